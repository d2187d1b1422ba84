"""Matting a large 8-bit frame with full-size work only on the person's edge. It needs no torch."""

import cv2
import numpy as np

from mattekd.errors import MattekdError
from mattekd.lifting import foreground, unclamped_alpha
from mattekd.ratios import safe_ratio

Matte = tuple[np.ndarray, np.ndarray]
"""A foreground (H, W, 3) and an alpha (H, W), in uint8."""

NAN = "The network's result is NaN: its weights are damaged, or overflow."
_TILE, _SOLID = 8, np.uint64(2**64 - 1)
"""So the alphas of a tile's row are one number."""
_RUNS_AT_ONCE = 4000
"""Their floats fit in a processor's cache."""
_HALF_A_LEVEL = 0.5 / 255


def shrink(frame: np.ndarray, ratio: float) -> np.ndarray:
    """Return (3, h, w) in [0, 1], as the network's own resizing would, from the rows that count."""
    if ratio == 1:
        return to_planes(frame)
    ratio = safe_ratio(size := frame.shape[:2], ratio)
    height, width = (int(side * ratio) for side in size)
    above, share = np.divmod((np.arange(height) + 0.5) / ratio - 0.5, 1)
    # In floats, since rounding to 8 bits would move a matte by up to 1 MAD.
    rows = frame.take(np.concatenate([above, above + 1]).astype(int), 0, mode="clip")
    planes = [cv2.resize(x.astype(np.float32), None, fx=ratio, fy=1) for x in cv2.split(rows)]
    upper, lower = np.split(np.array(planes)[..., :width] / 255, 2, axis=1)
    return upper + share.astype(np.float32)[:, None] * (lower - upper)


def lift(frame: np.ndarray, maps: np.ndarray, lean: bool) -> Matte:
    """Apply the maps (C, h, w) of lifting.py. Where the alpha is 0 or 255, the frame is kept.

    The unit of work is a run, which is one row of a tile.
    """
    maps, (height, width) = maps.astype(np.float32, copy=False), frame.shape[:2]
    if np.isnan(maps.sum()):
        raise MattekdError(NAN)
    fgr = cv2.copyMakeBorder(frame, 0, -height % _TILE, 0, -width % _TILE, cv2.BORDER_REPLICATE)
    rows, columns = _places(height, maps.shape[1]), _places(width, maps.shape[2])
    darkest, brightest = maps[1], maps[0] + maps[1]
    empty = _whole_tiles(np.maximum(darkest, brightest) < _HALF_A_LEVEL, rows, columns)
    solid = _whole_tiles(np.minimum(darkest, brightest) > 1 - _HALF_A_LEVEL, rows, columns)
    alphas = np.repeat(solid * _SOLID, _TILE, 0).ravel()
    colours, wide = fgr.reshape(len(alphas), -1), _widened(maps, width)
    band = np.flatnonzero(np.repeat(~(empty | solid), _TILE, 0))
    for first in range(0, len(band), _RUNS_AT_ONCE):
        down, across = np.divmod(runs := band[first : first + _RUNS_AT_ONCE], len(columns))
        heights = rows.take(down)
        planes = to_planes(colours.take(runs, 0).reshape(1, -1, 3))[None]
        alpha = unclamped_alpha(planes, _sampled(wide[:2], heights, across)).clip(0, 1)
        alphas[runs] = levels = cv2.convertScaleAbs(alpha[0, 0], alpha=255).view(np.uint64)[0]
        if len(maps) > 2 and len(soft := np.flatnonzero((levels != 0) & (levels != _SOLID))):
            planes, alpha = (_chosen(each, soft) for each in (planes, alpha))
            large = _sampled(wide[2:], heights[soft], across[soft])
            pixels = colours.take(runs[soft], 0).reshape(1, -1, 3)
            mixed = cv2.inRange(levels[soft].view(np.uint8)[None], np.array(1), np.array(254))
            cv2.copyTo(planes_to_bytes(foreground(planes, large, alpha, lean)[0]), mixed, pixels)
            colours[runs[soft]] = pixels.reshape(len(soft), -1)
    pha = alphas.view(np.uint8).reshape(fgr.shape[:2])
    return np.ascontiguousarray(fgr[:height, :width]), np.ascontiguousarray(pha[:height, :width])


def composite(matte: Matte, scene: np.ndarray) -> np.ndarray:
    """Put the foreground on a picture of its size."""
    fgr, pha = matte
    result = cv2.copyTo(fgr, pha, scene.copy())
    if (soft := cv2.findNonZero(cv2.inRange(pha, np.array(1), np.array(254)))) is not None:
        places = soft.reshape(-1, 2) @ np.array([1, pha.shape[1]])
        share = pha.take(places)[None] * np.float32(1 / 255)
        front, back = (x.reshape(-1, 3).take(places, 0)[None] for x in (fgr, scene))
        result.reshape(-1, 3)[places] = cv2.blendLinear(front, back, share, 1 - share)[0]
    return result


def to_planes(picture: np.ndarray) -> np.ndarray:
    """Turn (H, W, C) uint8 into (C, H, W) in [0, 1]."""
    planes = np.array(cv2.split(picture), np.float32)
    planes /= 255
    return planes


def planes_to_bytes(planes: np.ndarray) -> np.ndarray:
    """Turn (C, H, W) in [0, 1] into (H, W, C) uint8, or (H, W) if there is one channel."""
    planes = planes.astype(np.float32, copy=False)
    return cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in planes])


def _places(side: int, small_side: int) -> np.ndarray:
    """Return, tile by tile, where each pixel of a side lies in the maps."""
    pixels = np.arange(side + -side % _TILE).reshape(-1, _TILE)
    return ((pixels + 0.5) * small_side / side - 0.5).clip(0, small_side - 1).astype(np.float32)


def _whole_tiles(holds: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return, for each tile, whether this holds at all the places that it is interpolated from."""
    misses = cv2.integral((~holds).view(np.uint8))
    for axis, places in enumerate((rows, columns)):
        first, last = places[:, 0].astype(int), np.ceil(places[:, -1]).astype(int)
        misses = misses.take(last + 1, axis) - misses.take(first, axis)
    return misses == 0


def _widened(maps: np.ndarray, width: int) -> np.ndarray:
    """Enlarge only the rows of the maps, and cut them into runs: (C, h, tiles, `_TILE`)."""
    wide = np.zeros((*maps.shape[:2], width + -width % _TILE), np.float32)
    for plane, own in zip(maps, wide, strict=True):
        cv2.resize(plane, (width, len(plane)), own[:, :width])
    return wide.reshape(*maps.shape[:2], -1, _TILE)


def _sampled(wide: np.ndarray, heights: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Not `cv2.remap`, which before OpenCV 5 rounds each place to a 32nd of a cell."""
    runs, (above, below) = wide.reshape(len(wide), -1, _TILE), (np.floor(heights), np.ceil(heights))
    upper, lower = (runs.take(y.astype(int) * wide.shape[2] + across, 1) for y in (above, below))
    lower -= upper
    lower *= (heights - above).repeat(_TILE).reshape(-1, _TILE)
    return np.add(upper, lower, out=upper).reshape(1, len(wide), 1, -1)


def _chosen(planes: np.ndarray, runs: np.ndarray) -> np.ndarray:
    return planes.reshape(planes.shape[1], -1, _TILE).take(runs, 1).reshape(*planes.shape[:3], -1)
