"""Convolutions with rounded weights and activations, trained as in Jacob et al., 2018.

The parameters stay floats, under their own keys. A layer rounds inside its `forward`, where ZeRO 3
has its whole weight, and the gradient passes as if nothing had happened. Each grid follows from the
values at hand, so there is nothing more to save or to share among ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from mattekd.errors import BadValueError
from mattekd.model.blocks.layers import BinaryConv2d
from mattekd.model.parts import matches

LEVELS = {"w1": 2, "w1.58": 3, "w2": 4, "w4": 15, "w8": 255}
"""They lie evenly on both sides of 0, with one step for each output channel."""
_REFITS = 3
_LARGEST_GAIN = 16


def grid(weight: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Return each weight as a number of steps, and each channel's step, fitted by least squares."""
    rows, top = weight.detach().float().flatten(1), (levels - 1) / 2
    step = rows.abs().amax(1, keepdim=True) / top
    if levels < LEVELS["w8"]:  # Start a little above the best step for a normal distribution.
        squares = (rows / step.clamp(min=1e-30)).square()
        # Its variance comes from the fourth moment, or many small weights would clip the few large.
        variance = squares.square().sum(1, True) / (3 * squares.sum(1, True)).clamp(min=1e-30)
        step = step * (3.1 * levels**-0.76 * variance.sqrt()).clamp(max=1)
    for _ in range(_REFITS):
        codes = (rows / step.clamp(min=1e-30) + top).round().clamp(0, levels - 1) - top
        step = (rows * codes).sum(1, keepdim=True) / codes.square().sum(1, True).clamp(min=1e-30)
    return codes.view(weight.shape), step.view(-1, *[1] * (weight.ndim - 1))


@dataclass
class Rounding:
    """Stands in for a convolution's `forward`."""

    layer: Any
    forward: Callable[..., Tensor]
    levels: int
    activations: bool
    evens: bool
    codes: Tensor | None = None
    """Those of a weight that `bake` has rounded for good."""

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.activations:
            x = _passing(_in_8_bits(x.detach().float(), self.evens), x)
        if self.codes is not None:
            return self.forward(x, *args, **kwargs)
        parameters = self.layer._parameters
        weight = parameters["weight"]
        parameters["weight"] = _passing(torch.mul(*grid(weight, self.levels)), weight)
        try:
            return self.forward(x, *args, **kwargs)
        finally:
            parameters["weight"] = weight


def quantize(network: nn.Module, patterns: Mapping[str, str]) -> None:
    """Give the convolutions that a pattern names, or that lie below it, its scheme. Later wins."""
    layers: dict[str, Any] = {p: x for p, x in network.named_modules() if isinstance(x, _ConvNd)}
    schemes: dict[str, str] = {}
    for pattern, scheme in patterns.items():
        named = [p for p in layers if matches(p, pattern) or matches(p, f"{pattern}.**")]
        if not named:
            raise BadValueError(f"'{pattern}' matches no convolution. `mattekd taps` lists them.")
        schemes |= dict.fromkeys(named, scheme)
    for path, layer in layers.items():
        if isinstance(layer.forward, Rounding):
            layer.forward = layer.forward.forward
        if (scheme := schemes.get(path, "float")) == "float":
            continue
        if (levels := LEVELS.get(scheme.removesuffix("a8"))) is None:
            raise BadValueError(f"'{scheme}' is no way of rounding that this release knows.")
        if "weight" not in layer._parameters:
            raise BadValueError(f"{path} computes its weight by itself, so it cannot be rounded.")
        if isinstance(layer, BinaryConv2d):
            layer.binary = layer.centred = False
        rounds_input, evens = scheme.endswith("a8"), reads_joined_maps(path)
        layer.forward = Rounding(layer, layer.forward, levels, rounds_input, evens)


def roundings(network: nn.Module) -> Iterator[Rounding]:
    return (x.forward for x in network.modules() if isinstance(x.forward, Rounding))


def coarse_levels(layer: nn.Module) -> int | None:
    """Return how many levels a layer's weights have, if they have fewer than 8 bits."""
    levels = layer.forward.levels if isinstance(layer.forward, Rounding) else None
    return None if levels == LEVELS["w8"] else levels


@torch.no_grad()
def bake(network: nn.Module) -> None:
    """Replace the float weights by the rounded ones, for a network that will not learn again."""
    for each in roundings(network):
        if each.codes is None:
            each.codes, step = grid(each.layer.weight, each.levels)
            each.layer.weight.copy_(each.codes * step)


def reads_joined_maps(path: str) -> bool:
    """Whether this convolution's input holds maps of unlike ranges, such as 70 and 1."""
    return path.startswith("decoder.") and path.endswith(".0")


def evening_gains(peaks: Tensor) -> Tensor:
    """Return the factors that let channels with these peaks (..., C) share one grid."""
    # A state can grow to 1 in a longer clip, so no channel gets less room.
    return 1 / peaks.maximum((peaks.amax(-1, keepdim=True) / _LARGEST_GAIN).clamp(min=1))


def _in_8_bits(x: Tensor, evens: bool) -> Tensor:
    """Each frame has its own grid, so that a batch and a stream give the same."""
    if evens:
        gains = evening_gains(x.abs().amax((2, 3)))[..., None, None]
        return _in_8_bits(x * gains, False) / gains
    places = list(range(1, x.ndim))
    span = x.amax(places, keepdim=True).clamp(min=0) - x.amin(places, keepdim=True).clamp(max=0)
    step = (span / 255).clamp(min=1e-30)
    return (x / step).round() * step


def _passing(rounded: Tensor, exact: Tensor) -> Tensor:
    rounded = rounded.to(exact.dtype)
    return rounded + (exact - exact.detach()) if exact.requires_grad else rounded
