"""Giving a narrower network the weights of a wider one (after He et al., 2017).

Channels are chosen greedily. Then, in one forward pass, each convolution is solved by ridge
regression from the student's own input to the teacher's output, so it makes up for what the
layers before it have lost. Weights are rounded in that pass too, so that holds for their errors.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import BadValueError
from mattekd.model.architectures import architecture_of
from mattekd.model.architectures.base import LEAN_SUFFIX
from mattekd.model.blocks.ops import rescale
from mattekd.model.network import MattingNetwork
from mattekd.model.quantize import coarse_levels
from mattekd.model.transforms.least_squares import choose_channels, factorise, refit
from mattekd.model.transforms.narrowing import narrowed
from mattekd.model.transforms.probing import AT_ONCE, convolutions, output_sizes, sampled, watching

Channels = dict[str, Tensor]
"""Numbers of the teacher's channels, by the path of a layer."""

_FRESH_EVERY = 4
"""One clip in so many starts from no state, as a video's first frame does."""


class _Samples(NamedTuple):
    frames: Tensor
    states: list[Tensor]
    """The teacher's, before those frames."""
    ratio: float

    def show_to(self, teacher: MattingNetwork) -> None:
        parts = (each.split(AT_ONCE) for each in (self.frames, *self.states))
        for frames, *states in zip(*parts, strict=True):
            teacher.predict(frames, states, self.ratio)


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
    earlier, frames = clips[:, : max(clips.shape[1] - 1, 1)], clips[:, -1]
    runs = [teacher.predict(x, downsample_ratio=ratio).rec for x in earlier.split(AT_ONCE)]
    states = [torch.cat(each) for each in zip(*runs, strict=True)]
    for state in states:
        state[::_FRESH_EVERY] = 0
    samples = _Samples(frames, states, ratio)
    gated = narrowed(teacher, student.widths, rescale(frames, ratio))
    moments = _input_moments(student, gated, samples)
    wiring = _Wiring(student, gated, moments)
    weights = _kept_weights(gated, wiring.outputs, wiring.inputs)
    if "refiner.conv.6.weight" not in weights:  # With no slope, the student's own adds no noise.
        for parameter in student.get_submodule("refiner.conv.6").parameters():
            parameter.zero_()
        weights |= student.refiner.state_dict(prefix="refiner.")
    if student.variant != teacher.variant:
        _make_lean(student, weights, moments, wiring.inputs)
    student.load_state_dict(weights | student.markers())
    targets = _targets(student, teacher, wiring.outputs, samples)
    kept_states = [state[:, wiring.taps[f"r{n}"]] for n, state in enumerate(states, start=1)]
    norms = _norms(student)
    with ExitStack() as hooks:
        for path, target in targets.items():
            hook = partial(refit, target, norms.get(path))
            hooks.enter_context(student.get_submodule(path).register_forward_pre_hook(hook))
        student.predict(frames, kept_states, ratio)
    student.train(was_training)
    return wiring.outputs | wiring.taps


class _Wiring:
    """Chooses the channels to keep, and works out what that means for each convolution."""

    def __init__(
        self, student: MattingNetwork, teacher: MattingNetwork, moments: Mapping[str, _Moments]
    ) -> None:
        self._ours, self._theirs = convolutions(student), convolutions(teacher)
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
            kept = choose_channels(covariance, weight, count, 2 if halves else 1).sort().values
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
    for path, layer in convolutions(student).items():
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
    student: MattingNetwork, teacher: MattingNetwork, samples: _Samples
) -> dict[str, _Moments]:
    ours, theirs = convolutions(student), convolutions(teacher)
    dense = (path for path, layer in theirs.items() if layer.groups == 1)
    paths = [path for path in dense if ours[path].in_channels < theirs[path].in_channels]
    inputs = defaultdict[str, list[Tensor]](list)

    def keep(path: str, x: Tensor, _output: Tensor) -> None:
        inputs[path].append(sampled(theirs[path], x, len(samples.frames)).mT.flatten(0, 1))

    with watching(teacher, paths, keep):
        samples.show_to(teacher)
    rows = ((path, torch.cat(parts)) for path, parts in inputs.items())
    return {p: _Moments(x.mean(0).double(), x.T.cov(correction=0).double()) for p, x in rows}


def _targets(
    student: MattingNetwork, teacher: MattingNetwork, outputs: Channels, samples: _Samples
) -> dict[str, Tensor | None]:
    """Return the teacher's sampled outputs for the convolutions, from the first that has changed.

    A layer that the teacher lacks has none, nor has a narrowed gate, whose units are not traced.
    """
    ours, theirs = convolutions(student), convolutions(teacher)
    sizes = output_sizes(student, samples.frames[:1], samples.ratio)

    def is_same(path: str) -> bool:
        same_shape = path in ours and ours[path].weight.shape == theirs[path].weight.shape
        return same_shape and not coarse_levels(ours[path])

    rounded = dict.fromkeys(path for path in sizes if coarse_levels(ours[path]))
    # One value a clip is too little to fit to, except among the many clips of a rounded student.
    fitted = {path for path in sizes if rounded or sizes[path] != (1, 1)}
    parts: dict[str, list[Tensor]] = {p: [] for p in dropwhile(is_same, theirs) if p in fitted}

    def keep(path: str, _input: Tensor, output: Tensor) -> None:
        output = F.adaptive_avg_pool2d(output, sizes[path])
        output = sampled(ours[path], output, len(samples.frames))
        parts[path].append(output[:, outputs[path]] if path in outputs else output)

    with watching(teacher, parts, keep):
        samples.show_to(teacher)
    targets = ((path, torch.cat(parts.pop(path))) for path in list(parts))
    return rounded | {path: x for path, x in targets if x.shape[1] == ours[path].out_channels}


def _gains(weight: Tensor, variance: Tensor, eps: float) -> Tensor:
    """Return what a BatchNorm multiplies by, shaped for the weight of the convolution before it."""
    return (weight / (variance + eps).sqrt()).view(-1, 1, 1, 1)


def _norms(network: nn.Module) -> dict[str, Any]:
    """Return each BatchNorm by the path of the convolution before it."""
    pairs = pairwise(network.named_modules())
    return {path: norm for (path, _), (_, norm) in pairs if isinstance(norm, nn.BatchNorm2d)}
