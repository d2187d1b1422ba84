"""The factor by which a network shrinks its frames, with no need of torch."""

import math
from collections.abc import Sequence

from mattekd.errors import BadValueError

SMALLEST_SIDE = 16
RATIO_NUDGE = 1 + 2**-22
_LONG_SIDE = 512


def default_ratio(size: tuple[int, int], frame_size: int | None = None) -> float:
    """Return the ratio that brings the long side down to a network's frame size."""
    return min((frame_size or _LONG_SIDE) / max(size), 1)


def scaled(size: tuple[int, int], ratio: float) -> tuple[int, int]:
    return round(size[0] * ratio), round(size[1] * ratio)


def require_enough_pixels(size: tuple[int, int], ratio: float = 1) -> None:
    if min(size) * ratio < SMALLEST_SIDE:
        shrunk = f" at a downsample ratio of {ratio:.3g}" if ratio < 1 else ""
        raise BadValueError(
            f"{size[0]}×{size[1]} is too small{shrunk}: it leaves the network less than "
            f"{SMALLEST_SIDE} pixels."
        )


def safe_ratio(size: Sequence[int], ratio: float) -> float:
    """Raise a ratio by a rounding's worth, if a rounding would otherwise cost a side a pixel.

    854 × (512 / 854) is 511.99997 in ONNX's 32 bits, and 720 × 0.35 is below 252 in torch's 64.
    """
    single = _single(ratio)
    raised = _single(single * _single(RATIO_NUDGE))
    for side in map(int, size):
        if int(min(_single(side * single), side * ratio)) < int(_single(side * raised)):
            return raised
    return ratio


def _single(value: float) -> float:
    """Round to float32. torch's compiler would take numpy's for a tensor, and break its graph."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**24), exponent - 24)
