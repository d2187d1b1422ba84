"""Giving a narrower network the weights of a wider one (after He et al., 2017).

Channels are chosen greedily. Then, in one forward pass, each convolution is solved by ridge
regression from the student's own input to the teacher's output, so it makes up for what the
layers before it have lost.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mattekd.errors import BadValueError
from mattekd.model.architectures import architecture_of
from mattekd.model.architectures.base import LEAN_SUFFIX
from mattekd.model.blocks.ops import rescale
from mattekd.model.network import MattingNetwork
from mattekd.model.transforms.least_squares import MOST_PLACES, choose_channels, factorise, refit
from mattekd.model.transforms.narrowing import narrowed

Channels = dict[str, Tensor]
"""Numbers of the teacher's channels, by the path of a layer."""

_FRESH_EVERY = 4
"""One clip in so many starts from no state, as a video's first frame does."""


class _Moments(NamedTuple):
    """Of the channels that a convolution reads."""

    mean: Tensor
    covariance: Tensor


def check_can_inherit(student: MattingNetwork, teacher: MattingNetwork) -> None:
    if student.variant not in (teacher.variant, teacher.variant + LEAN_SUFFIX):
        raise BadValueError(
            f"A {student.variant} cannot inherit the weights of a {teacher.variant}. "
            f"Set --model-variant {teacher.variant}."
        )
    if architecture_of(teacher.variant).binary:
        raise BadValueError("A 1-bit network cannot be pruned.")
    if teacher.has_other_widths or teacher.widths.keys() & {"gates"} - student.widths.keys():
        raise BadValueError(
            "The teacher was pruned where --widths cannot follow. Give it as --checkpoint."
        )
    for layer, width in student.widths.items():
        if width > teacher.widths.get(layer, width):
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
    teacher = narrowed(teacher, student.widths, rescale(clips[:, -1], ratio))
    states: list[Any] = [None] * 4
    for frame in clips.unbind(1)[: max(clips.shape[1] - 1, 1)]:
        states = teacher.predict(frame, states, ratio).rec
    for state in states:
        state[::_FRESH_EVERY] = 0

    def run_teacher() -> None:
        teacher.predict(clips[:, -1], states, ratio)

    moments = _input_moments(student, teacher, run_teacher)
    wiring = _Wiring(student, teacher, moments)
    weights = _kept_weights(teacher, wiring.outputs, wiring.inputs)
    if "refiner.conv.6.weight" not in weights:  # With no slope, the student's own adds no noise.
        for parameter in student.get_submodule("refiner.conv.6").parameters():
            parameter.zero_()
        weights |= student.refiner.state_dict(prefix="refiner.")
    if student.variant != teacher.variant:
        _make_lean(student, weights, moments, wiring.inputs)
    student.load_state_dict(weights | student.markers())
    targets = _targets(student, teacher, wiring.outputs, run_teacher)
    kept_states = [state[:, wiring.taps[f"r{n}"]] for n, state in enumerate(states, start=1)]
    norms = _norms(student)
    with ExitStack() as hooks:
        for path, target in targets.items():
            hook = partial(refit, target, norms.get(path))
            hooks.enter_context(student.get_submodule(path).register_forward_pre_hook(hook))
        student.predict(clips[:, -1], kept_states, ratio)
    student.train(was_training)
    return wiring.outputs | wiring.taps


class _Wiring:
    """Chooses the channels to keep, and works out what that means for each convolution."""

    def __init__(
        self, student: MattingNetwork, teacher: MattingNetwork, moments: Mapping[str, _Moments]
    ) -> None:
        self._ours, self._theirs = _convolutions(student), _convolutions(teacher)
        self._moments, self._norms = moments, _norms(teacher)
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
            squeeze = f"decoder.decode{n - 1}.squeeze"
            first = squeeze if squeeze in self._theirs else reader
            kept = self.taps[stage] = self._connect(writers, [first], halves=True)
            if first == squeeze:
                self._connect([squeeze], [reader])
            half = teacher.widths[f"decode{n}"] // 2
            state = self.taps[f"r{n}"] = self.outputs[f"{stage}.gru.hh.0"] = kept.chunk(2)[1] - half
            both = self.outputs[f"{stage}.gru.ih.0"] = torch.cat([state, state + half])
            self.inputs[f"{stage}.gru.ih.0"] = self.inputs[f"{stage}.gru.hh.0"] = both
            writers = [reader]
        self.taps["aspp"] = self.taps["decoder.decode4"]
        self._connect(writers, ["decoder.decode0.conv.3"])
        hidden = self._connect(["decoder.decode0.conv.3"], ["project_mat.conv", "project_seg.conv"])
        self.taps["decoder.decode0"] = hidden
        if "refiner.conv.0" not in self._theirs:
            return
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
                weight = weight * _gains(norm.weight, norm.running_var, norm.eps)
            covariance = self._moments[readers[0]].covariance[:width, :width]
            kept = choose_channels(covariance, weight, count, 2 if halves else 1)
        self.outputs |= dict.fromkeys(writers, kept)
        for reader in readers:
            squeeze = self._ours.get(reader.removesuffix(".conv.0") + ".squeeze")
            before_skips = squeeze.out_channels if squeeze else count
            skips = torch.arange(self._ours[reader].in_channels - before_skips) + width
            self.inputs[reader] = torch.cat([kept, skips])
        return kept


def _kept_weights(
    teacher: MattingNetwork, outputs: Channels, inputs: Channels
) -> dict[str, Tensor]:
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
    return weights


def _make_lean(
    student: MattingNetwork,
    weights: dict[str, Tensor],
    moments: Mapping[str, _Moments],
    inputs: Channels,
) -> None:
    """Change a full decoder's weights into a lean one's."""
    for path, layer in _convolutions(student).items():
        key, (stage, _, name) = f"{path}.weight", path.rpartition(".")
        if name == "squeeze":
            reader, count = f"{stage}.conv.0", layer.in_channels
            kept, (mean, covariance) = inputs[reader][:count], moments[reader]
            power = (covariance + mean.outer(mean))[kept][:, kept]
            below, skips = weights[f"{reader}.weight"].tensor_split([count], dim=1)
            scale, variance = (weights[f"{stage}.conv.1.{k}"] for k in ("weight", "running_var"))
            gains = _gains(scale, variance, _norms(student)[reader].eps)
            down, up = factorise(power, below * gains, layer.out_channels)
            weights[key] = down[..., None, None]
            below = torch.einsum("oihw,ir->orhw", below, up)
            weights[f"{reader}.weight"] = torch.cat([below, skips], dim=1)
        elif layer.kernel_size == (1, 1):
            weights[key] = weights[key].sum((2, 3), keepdim=True)


def _input_moments(
    student: MattingNetwork, teacher: MattingNetwork, run: Callable[[], None]
) -> dict[str, _Moments]:
    moments, ours = {}, _convolutions(student)

    def keep(path: str, x: Tensor, _output: Tensor) -> None:
        rows = x.movedim(1, -1).flatten(0, 2)
        rows = rows[:: len(rows) // MOST_PLACES | 1]
        rows = rows - (mean := rows.mean(0))
        moments[path] = _Moments(mean.double(), (rows.T @ rows).double() / len(rows))

    narrowed = [
        path
        for path, theirs in _convolutions(teacher).items()
        if theirs.groups == 1 and ours[path].in_channels < theirs.in_channels
    ]
    with _watching(teacher, narrowed, keep):
        run()
    return moments


def _targets(
    student: MattingNetwork, teacher: MattingNetwork, outputs: Channels, run: Callable[[], None]
) -> dict[str, Tensor]:
    """Return the teacher's outputs for the dense convolutions, from the first that reads less."""
    theirs, targets = _convolutions(teacher), dict[str, Tensor]()
    ours = _convolutions(student)

    def keep(path: str, _input: Tensor, output: Tensor) -> None:
        if targets or ours[path].weight[0].numel() < theirs[path].weight[0].numel():
            targets[path] = output[:, outputs[path]] if path in outputs else output.clone()

    with _watching(teacher, [path for path in theirs if theirs[path].groups == 1], keep):
        run()
    return targets


def _gains(weight: Tensor, variance: Tensor, eps: float) -> Tensor:
    """Return what a BatchNorm multiplies by, shaped for the weight of the convolution before it."""
    return (weight / (variance + eps).sqrt()).view(-1, 1, 1, 1)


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
