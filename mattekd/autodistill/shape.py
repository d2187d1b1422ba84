"""Choosing a student's widths and frame size by timing it on this machine."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mattekd.errors import MattekdError
from mattekd.evaluation.timing import frame_times, onnx_predictor
from mattekd.inference.predictors import Predictor
from mattekd.media.images import Size
from mattekd.model import MattingNetwork
from mattekd.model.architectures.base import DECODER_WIDTHS, LEAN_SUFFIX
from mattekd.ratios import default_ratio

log = logging.getLogger(__name__)

_LADDER = (
    ((128, 64, 32, 32), 1),
    ((128, 64, 32, 32), 0.75),
    ((96, 64, 32, 32), 0.5),
    ((64, 32, 32, 32), 0.25),
)
"""The most channels in decode4 to decode1, and the share of the backbone's inner channels."""
_BLOCK = 16
"""Runtimes work on so many channels at once, so a width in between saves nothing."""
_GAIN_FROM_WIDTHS = 1.2
"""Smaller frames cost less accuracy than fewer channels, until they give all but this factor."""
_SMALLEST_SHARE, _SMALLEST_SIDE = 0.2, 32
_TOLERANCE = 0.05


class Shape(NamedTuple):
    variant: str
    widths: dict[str, int]
    frame_size: int
    speedup: float
    teacher_seconds: float
    """For a frame in ONNX Runtime, on one thread."""


def choose_shape(teacher: MattingNetwork, size: Size, speedup: float) -> Shape:
    """Return the widest student that reaches the speed-up on frames that are not too small."""
    variant = teacher.variant.removesuffix(LEAN_SUFFIX) + LEAN_SUFFIX
    reference, sides = onnx_predictor(teacher), _frame_sizes(size, teacher.frame_size)
    wanted = sides[-1] * min(_GAIN_FROM_WIDTHS / speedup, 1) ** 0.5
    found: list[Shape] = []
    for widths in _narrower(teacher):
        student = onnx_predictor(MattingNetwork(variant, widths=widths).eval())
        found.append(
            Shape(variant, widths, *_fit_frame_size(reference, student, size, sides, speedup))
        )
        reached = found[-1].speedup >= (1 - _TOLERANCE) * speedup
        if reached and found[-1].frame_size >= min(wanted, sides[-1]):
            return found[-1]
    if fast := [each for each in found if each.speedup >= (1 - _TOLERANCE) * speedup]:
        # Near the limit, resizing and the refiner take most of the time, and channels little.
        largest = max(each.frame_size for each in fast)
        return next(each for each in fast if each.frame_size >= 0.85 * largest)
    raise MattekdError(
        f"--speedup {speedup:g} is out of reach. On frames of {size[0]}×{size[1]}, the smallest "
        f"student is {max(each.speedup for each in found):.1f} times as fast as the teacher on "
        "this machine."
    )


def _narrower(teacher: MattingNetwork) -> Iterator[dict[str, int]]:
    can_narrow, last = bool(teacher.backbone.channel_groups()), None
    for decoder, share in _LADDER:
        most = dict(zip(("decode4", "decode3", "decode2", "decode1"), decoder, strict=True))
        for layer, width in teacher.widths.items():
            if layer not in DECODER_WIDTHS and can_narrow and share < 1:
                most[layer] = max(round(share * width / _BLOCK), 1) * _BLOCK
        widths = {layer: min(most.get(layer, n), n) for layer, n in teacher.widths.items()}
        if widths != last:
            yield (last := widths)


def _frame_sizes(size: Size, teachers_own: int | None) -> list[int]:
    """Return the long sides at which both sides are even, as a lean decoder halves them."""
    largest = round(max(size) * default_ratio(size, teachers_own))
    least = min(max(round(_SMALLEST_SHARE * largest), _SMALLEST_SIDE), largest)
    sides = range(least + least % 2, largest + 1, 2)
    return [side for side in sides if min(size) * side // max(size) % 2 == 0] or [largest]


def _fit_frame_size(
    teacher: Predictor, student: Predictor, size: Size, sides: list[int], speedup: float
) -> tuple[int, float, float]:
    """Return the side whose speed-up is nearest, that speed-up, and the teacher's seconds."""

    def measure(chosen: list[int], rounds: int) -> tuple[np.ndarray, float]:
        cases = [(student, side / max(size)) for side in chosen]
        teachers, *own = frame_times([(teacher, None), *cases], size, rounds)
        return np.array(own) / teachers, teachers / 1000

    def nearest(side: float) -> int:
        return min(sides, key=lambda each: abs(each - side))

    # Time is nearly linear in the pixels that the network sees.
    coarse = sorted({nearest(side) for side in np.geomspace(sides[0], sides[-1], 4)})
    shares = np.maximum.accumulate(measure(coarse, 3)[0])
    guess = np.interp(1 / speedup, shares, np.square(coarse)) ** 0.5
    close = sorted({nearest(guess * factor) for factor in (0.92, 0.96, 1, 1.04, 1.08)})
    shares, seconds = measure(close, 9)
    best = int(np.abs(np.log(shares * speedup)).argmin())
    return close[best], float(1 / shares[best]), seconds
