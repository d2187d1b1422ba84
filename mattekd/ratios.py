"""The factor by which a network shrinks its frames, with no need of torch."""

from collections.abc import Sequence

import numpy as np

RATIO_NUDGE = 1 + 2**-22
_LONG_SIDE = 512


def default_ratio(size: tuple[int, int], frame_size: int | None = None) -> float:
    """Return the ratio that brings the long side down to a network's frame size."""
    return min((frame_size or _LONG_SIDE) / max(size), 1)


def safe_ratio(size: Sequence[int], ratio: float) -> float:
    """Raise a ratio by a rounding's worth, if a rounding would otherwise cost a side a pixel.

    854 × (512 / 854) is 511.99997 in ONNX's 32 bits, and 720 × 0.35 is below 252 in torch's 64.
    """
    sides, single = np.array([int(side) for side in size], np.float32), np.float32(ratio)
    raised = single * np.float32(RATIO_NUDGE)
    least = np.minimum(sides * single, sides.astype(float) * ratio)
    return float(raised) if (np.floor(least) < np.floor(sides * raised)).any() else ratio
