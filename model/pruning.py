"""Giving a narrower network the weights of a wider one (after He et al., 2017).

Channels are chosen greedily. Then, in one forward pass, each convolution is solved by ridge
regression from the student's own input to the teacher's output, so it makes up for what the
layers before it have lost.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import BadValueError
from mattekd.model.architectures.base import LEAN_SUFFIX
from mattekd.model.blocks.refiners import DeepGuidedFilter
from mattekd.model.network import MattingNetwork

Channels = dict[str, Tensor]
"""Numbers of the teacher's channels, by the path of a layer."""

_RIDGE = 1e-3
"""The pull towards the teacher's own weights, as a share of the inputs' mean variance."""
_MOST_PLACES = 60_000
_FRESH_EVERY = 4
"""One clip in so many starts from no state, as a video's first frame does."""


def check_can_inherit(student: MattingNetwork, teacher: MattingNetwork) -> None:
    if student.variant not in (teacher.variant, teacher.variant + LEAN_SUFFIX):
        raise BadValueError(
            f"A {student.variant} cannot inherit the weights of a {teacher.variant}. "
            f"Set --model-variant {teacher.variant}."
        )
    if teacher.decoder.decode4.conv is not None:
        raise BadValueError("A 1-bit network cannot be pruned.")
    if not isinstance(teacher.refiner, DeepGuidedFilter):
        raise BadValueError("The teacher has no refiner to hand on.")
    for layer, width in student.widths.items():
        if width > teacher.widths[layer]:
            raise BadValueError(
                f"The student's {layer} has {width} channels, and the teacher's only "
                f"{teacher.widths[layer]}."
            )


@torch.no_grad()
def inherit(
    student: MattingNetwork, teacher: MattingNetwork, clips: Tensor, ratio: float
) -> Channels:
    """Set the student's weights, fitted on the last frames of clips (B, T, 3, H, W).

    Return the teacher's channels that each narrowed tap of the student stands for.
    """
    check_can_inherit(student, teacher)
    was_training = student.training
    student.eval()
    ratio = min(ratio, 0.999)  # The teacher's refiner has to run.
    states: list[Any] = [None] * 4
    for frame in clips.unbind(1)[: max(clips.shape[1] - 1, 1)]:
        states = teacher.predict(frame, states, ratio).rec
    for state in states:
        state[::_FRESH_EVERY] = 0

    def run_teacher() -> None:
        teacher.predict(clips[:, -1], states, ratio)

    wiring = _Wiring(student, teacher, _input_covariances(student, teacher, run_teacher))
    _copy_kept(student, teacher, wiring.outputs, wiring.inputs)
    targets = _targets(student, teacher, wiring.outputs, run_teacher)
    kept_states = [state[:, wiring.taps[f"r{n}"]] for n, state in enumerate(states, start=1)]
    norms = _norms(student)
    with ExitStack() as hooks:
        for path, target in targets.items():
            refit = partial(_refit, target, norms.get(path))
            hooks.enter_context(student.get_submodule(path).register_forward_pre_hook(refit))
        student.predict(clips[:, -1], kept_states, ratio)
    student.train(was_training)
    return wiring.outputs | wiring.taps


class _Wiring:
    """Chooses the channels to keep, and works out what that means for each convolution."""

    def __init__(
        self, student: MattingNetwork, teacher: MattingNetwork, covariances: Mapping[str, Tensor]
    ) -> None:
        self._ours, self._theirs = _convolutions(student), _convolutions(teacher)
        self._covariances, self._norms = covariances, _norms(teacher)
        self.outputs: Channels = {}
        self.inputs: Channels = {}
        self.taps: Channels = {}
        for group in student.backbone.channel_groups():
            writers, readers = ([f"backbone.{path}" for path in side] for side in group)
            self._connect(writers, readers)
        if student.backbone.channels[3] != teacher.backbone.channels[3]:
            last = f"backbone.{student.backbone.last_convs[3]}"
            self.taps["f4"] = self._connect([last], ["aspp.aspp1.0", "aspp.aspp2.1"])
        writers = ["aspp.aspp1.0", "aspp.aspp2.1"]
        for n in (4, 3, 2, 1):
            stage, reader = f"decoder.decode{n}", f"decoder.decode{n - 1}.conv.0"
            kept = self.taps[stage] = self._connect(writers, [reader], halves=True)
            half = teacher.widths[f"decode{n}"] // 2
            state = self.taps[f"r{n}"] = self.outputs[f"{stage}.gru.hh.0"] = kept.chunk(2)[1] - half
            both = self.outputs[f"{stage}.gru.ih.0"] = torch.cat([state, state + half])
            self.inputs[f"{stage}.gru.ih.0"] = self.inputs[f"{stage}.gru.hh.0"] = both
            writers = [reader]
        self.taps["aspp"] = self.taps["decoder.decode4"]
        self._connect(writers, ["decoder.decode0.conv.3"])
        hidden = self._connect(["decoder.decode0.conv.3"], ["project_mat.conv", "project_seg.conv"])
        self.taps["decoder.decode0"] = hidden
        statistics = self._ours["refiner.conv.0"].in_channels - len(hidden)
        self.inputs["refiner.conv.0"] = torch.cat([torch.arange(statistics), hidden + statistics])
        self._connect(["refiner.conv.0"], ["refiner.conv.3"])
        self._connect(["refiner.conv.3"], ["refiner.conv.6"])

    def _connect(self, writers: list[str], readers: list[str], halves: bool = False) -> Tensor:
        """The readers take the writers' channels first, and then their skips."""
        count, width = (side[writers[0]].out_channels for side in (self._ours, self._theirs))
        kept = torch.arange(width)
        if count < width:
            weight = self._theirs[readers[0]].weight[:, :width]
            if norm := self._norms.get(readers[0]):
                weight = weight * (norm.weight / (norm.running_var + norm.eps).sqrt()).view(
                    -1, 1, 1, 1
                )
            covariance = self._covariances[readers[0]][:width, :width]
            kept = _choose(covariance, weight, count, 2 if halves else 1)
        self.outputs |= dict.fromkeys(writers, kept)
        for reader in readers:
            skips = torch.arange(self._ours[reader].in_channels - count) + width
            self.inputs[reader] = torch.cat([kept, skips])
        return kept


def _choose(covariance: Tensor, weight: Tensor, count: int, parts: int) -> Tensor:
    """Take, again and again, the channel that explains most of what the reader still misses.

    Each of so many equal parts of the channels gives an equal number.
    """
    columns = weight.transpose(0, 1).flatten(1).double()
    left = covariance + 1e-6 * covariance.diagonal().mean() * torch.eye(len(covariance)) + 1e-12
    read = columns @ columns.T @ left
    kept = torch.zeros(parts, len(left) // parts, dtype=torch.bool)
    for _ in range(count):
        closed = kept | (kept.sum(1, keepdim=True) == count // parts)
        gains = (left * read).sum(0) / left.diagonal().clamp(min=1e-18)
        best = int(gains.masked_fill(closed.flatten(), -torch.inf).argmax())
        kept.view(-1)[best] = True
        explained = left[best] / left[best, best].clamp(min=1e-18)
        read, left = read - read[:, best].outer(explained), left - left[:, best].outer(explained)
    return kept.flatten().nonzero()[:, 0]


def _copy_kept(
    student: MattingNetwork, teacher: MattingNetwork, outputs: Channels, inputs: Channels
) -> None:
    norms = _norms(teacher)
    paths = {module: path for path, module in teacher.named_modules()}
    outputs = outputs | {
        paths[norms[path]]: kept for path, kept in outputs.items() if path in norms
    }
    weights = teacher.state_dict()
    for key, value in weights.items():
        path = key.rpartition(".")[0]
        if path in outputs and value.ndim > 0:
            value = value[outputs[path]]
        weights[key] = value[:, inputs[path]] if path in inputs and value.ndim > 1 else value
    student.load_state_dict(weights | student.markers())


def _input_covariances(
    student: MattingNetwork, teacher: MattingNetwork, run: Callable[[], None]
) -> dict[str, Tensor]:
    covariances, ours = {}, _convolutions(student)

    def keep(path: str, x: Tensor, _output: Tensor) -> None:
        rows = x.movedim(1, -1).flatten(0, 2)
        rows = rows[:: len(rows) // _MOST_PLACES | 1]
        rows = rows - rows.mean(0)
        covariances[path] = (rows.T @ rows).double() / len(rows)

    narrowed = [
        path
        for path, theirs in _convolutions(teacher).items()
        if theirs.groups == 1 and ours[path].in_channels < theirs.in_channels
    ]
    with _watching(teacher, narrowed, keep):
        run()
    return covariances


def _targets(
    student: MattingNetwork, teacher: MattingNetwork, outputs: Channels, run: Callable[[], None]
) -> dict[str, Tensor]:
    """Return the teacher's outputs for the dense convolutions, from the first that lost inputs."""
    theirs, targets = _convolutions(teacher), dict[str, Tensor]()
    ours = _convolutions(student)

    def keep(path: str, _input: Tensor, output: Tensor) -> None:
        if targets or ours[path].in_channels < theirs[path].in_channels:
            targets[path] = output[:, outputs[path]] if path in outputs else output.clone()

    with _watching(teacher, [path for path in ours if theirs[path].groups == 1], keep):
        run()
    return targets


def _refit(
    target: Tensor, norm: nn.BatchNorm2d | None, layer: nn.Conv2d, inputs: tuple[Tensor]
) -> None:
    """Add to a convolution the least change that its error on these inputs calls for."""
    (x,) = inputs
    output = layer.forward(x)
    if output.shape[2:] == (1, 1):  # One value a clip is too little to fit to.
        return
    error = F.adaptive_avg_pool2d(target, (output.shape[2], output.shape[3])) - output
    step = output[:, 0].numel() // _MOST_PLACES | 1
    geometry: Any = layer.kernel_size, layer.dilation, layer.padding, layer.stride
    patches = torch.cat([F.unfold(frame, *geometry)[0, :, ::step].T for frame in x.split(1)])
    errors = error.flatten(2)[:, :, ::step].mT.flatten(0, 1)
    centre = patches.mean(0)
    patches -= centre
    gram = (patches.T @ patches).double()
    # With few places for each unknown, the teacher's weights are the better guess.
    ridge = _RIDGE * max(1, 100 * len(gram) / len(patches))
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-9)
    change = torch.linalg.solve(gram, (patches.T @ errors).double()).float()
    layer.weight += change.T.reshape(layer.weight.shape)
    offset = errors.mean(0) - centre @ change
    if layer.bias is not None:
        layer.bias += offset
    elif norm is not None and norm.running_mean is not None:
        norm.running_mean -= offset


def _convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    return {path: each for path, each in network.named_modules() if isinstance(each, nn.Conv2d)}


def _norms(network: nn.Module) -> dict[str, Any]:
    """Return each BatchNorm by the path of the convolution before it."""
    pairs = pairwise(network.named_modules())
    return {path: norm for (path, _), (_, norm) in pairs if isinstance(norm, nn.BatchNorm2d)}


@contextmanager
def _watching(
    network: nn.Module, paths: list[str], watch: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    def hook(path: str, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        watch(path, inputs[0], output)

    with ExitStack() as hooks:
        for path in paths:
            layer = network.get_submodule(path)
            hooks.enter_context(layer.register_forward_hook(partial(hook, path)))
        yield
