"""Choosing a student's widths and frame size by timing it on this machine."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from mattekd.errors import MattekdError
from mattekd.export.timing import bits_predictor, frame_times, onnx_predictor
from mattekd.inference.predictors import Predictor
from mattekd.media.images import Size
from mattekd.model import MattingNetwork
from mattekd.model.architectures.base import LEAN_SUFFIX, backbone_widths
from mattekd.ratios import default_ratio


class _Rung(NamedTuple):
    """One step down in width."""

    decoder: tuple[int, int, int, int]
    """The most channels in decode4 to decode1."""
    backbone: float
    """The share of its inner channels that stay."""
    least_gain: float
    """The part of the speed-up that the widths must give. Smaller frames give the rest."""


# Smaller frames cost less accuracy than a narrower backbone does, so that is the last resort.
_LADDER = (
    _Rung((128, 80, 32, 32), 1, 1.1),
    _Rung((128, 64, 32, 32), 1, 0.8),
    _Rung((96, 64, 32, 32), 0.5, 0.8),
    _Rung((64, 32, 32, 32), 0.25, 0.8),
)
_BLOCK = 16
"""Runtimes work on so many channels at once, so a width in between saves nothing."""
_ROUND_SIDE = 32
"""Sides that are multiples of this are both faster and more accurate than their neighbours."""
_SMALLEST_SHARE = 0.2
_SLOWEST, _FASTEST = 0.95, 1.08
"""What counts as the speed-up that was asked for, as shares of it."""


class Shape(NamedTuple):
    variant: str
    widths: dict[str, int]
    frame_size: int
    speedup: float


def choose_shape(teacher: MattingNetwork, size: Size, speedup: float) -> Shape:
    """Return the widest student that reaches the speed-up on frames that are not too small."""
    variant = teacher.variant.removesuffix(LEAN_SUFFIX) + LEAN_SUFFIX
    reference, sides = onnx_predictor(teacher), _frame_sizes(size, teacher.frame_size)
    found: list[Shape] = []
    fast: list[Shape] = []
    for rung in _LADDER:
        widths = _widths(teacher, rung)
        if not found or widths != found[-1].widths:
            fitted = _fit_frame_size(reference, _untrained(variant, widths), size, sides, speedup)
            found.append(Shape(variant, widths, *fitted))
        if (shape := found[-1]).speedup >= _SLOWEST * speedup:
            if shape.frame_size >= sides[-1] * min(rung.least_gain / speedup, 1) ** 0.5:
                return shape
            fast.append(shape)
    if fast:
        # Near the limit, resizing and the refiner take most of the time, and channels little.
        largest = max(each.frame_size for each in fast)
        return next(each for each in fast if each.frame_size >= 0.85 * largest)
    raise _out_of_reach(speedup, size, max(each.speedup for each in found))


def with_larger_frames(shape: Shape, teacher: MattingNetwork, size: Size) -> Shape:
    """Spend on frames what a shape that has been narrowed further has gained in time."""
    sides = [side for side in _frame_sizes(size, teacher.frame_size) if side >= shape.frame_size]
    student = _untrained(shape.variant, shape.widths)
    fitted = _fit_frame_size(onnx_predictor(teacher), student, size, sides, shape.speedup)
    return Shape(shape.variant, shape.widths, *fitted)


def choose_binary_shape(
    teacher: MattingNetwork, variant: str, size: Size, speedup: float, longest_side: int
) -> Shape:
    """Return the 1-bit student on the largest frames, up to that side, that reach the speed-up."""
    sides = _frame_sizes(size, None)
    sides = [side for side in sides if side <= longest_side] or sides[:1]
    reference, student = onnx_predictor(teacher), bits_predictor(MattingNetwork(variant).eval())
    shape = Shape(variant, {}, *_fit_frame_size(reference, student, size, sides, speedup))
    if shape.speedup < _SLOWEST * speedup:
        raise _out_of_reach(speedup, size, shape.speedup)
    return shape


def _untrained(variant: str, widths: dict[str, int]) -> Predictor:
    """It sees nobody. Its matte would be all edge, which takes longer to lift than a person's."""
    network = MattingNetwork(variant, widths=widths).eval()
    nn.init.constant_(network.get_parameter("project_mat.conv.bias"), -100)
    return onnx_predictor(network)


def _out_of_reach(speedup: float, size: Size, reached: float) -> MattekdError:
    return MattekdError(
        f"--speedup {speedup:g} is out of reach. On frames of {size[0]}×{size[1]}, the smallest "
        f"student is {reached:.1f} times as fast as the teacher on this machine."
    )


def share_of(width: int, share: float) -> int:
    return max(round(share * width / _BLOCK), 1) * _BLOCK


def _widths(teacher: MattingNetwork, rung: _Rung) -> dict[str, int]:
    most = dict(zip(("decode4", "decode3", "decode2", "decode1"), rung.decoder, strict=True))
    if rung.backbone < 1 and teacher.backbone.channel_groups():
        for layer in backbone_widths(teacher.widths).keys() - {"gates"}:
            most[layer] = share_of(teacher.widths[layer], rung.backbone)
    return {layer: min(most.get(layer, width), width) for layer, width in teacher.widths.items()}


def _frame_sizes(size: Size, teachers_own: int | None) -> list[int]:
    """Return the long sides at which both sides are even, as a lean decoder halves them."""
    largest = round(max(size) * default_ratio(size, teachers_own))
    least = max(round(_SMALLEST_SHARE * largest / 2) * 2, _ROUND_SIDE)
    sides = range(least, largest + 1, 2)
    even = [side for side in sides if min(size) * side // max(size) % 2 == 0]
    return even or [max(largest, _ROUND_SIDE)]


def _fit_frame_size(
    teacher: Predictor, student: Predictor, size: Size, sides: list[int], speedup: float
) -> tuple[int, float]:
    """Return the side that comes nearest to the speed-up, and the speed-up that it gives."""

    def measure(wanted: Iterable[float], rounds: int) -> dict[int, float]:
        chosen = sorted({min(sides, key=lambda side: abs(side - each)) for each in wanted})
        cases = [(student, min(side / max(size), 1)) for side in chosen]
        teachers, *own = frame_times([(teacher, None), *cases], size, rounds)
        return {side: teachers / time for side, time in zip(chosen, own, strict=True)}

    # Time is nearly linear in the pixels that the network sees.
    coarse = measure(np.geomspace(sides[0], sides[-1], 4), 3)
    times = np.maximum.accumulate([1 / each for each in coarse.values()])
    guess = np.interp(1 / speedup, times, np.square(list(coarse))) ** 0.5
    rounded = round(guess / _ROUND_SIDE) * _ROUND_SIDE
    close = measure([rounded, *(guess * factor for factor in (0.92, 0.96, 1, 1.04))], 11)
    if close.get(sides[-1], 0) >= speedup:  # Else noise could choose a smaller side for no gain.
        return sides[-1], close[sides[-1]]

    def cost(side: int) -> tuple[bool, bool, float]:
        share = close[side] / speedup
        is_round = side % _ROUND_SIDE == 0 and share <= _FASTEST
        return share < _SLOWEST, not is_round or share < _SLOWEST, abs(np.log(share))

    best = min(close, key=cost)
    return best, close[best]
