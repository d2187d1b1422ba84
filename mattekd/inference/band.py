"""Matting a large 8-bit frame with full-size work only on the person's edge. It needs no torch."""

from collections.abc import Iterator

import cv2
import numpy as np

from mattekd.errors import MattekdError
from mattekd.lifting import foreground, unclamped_alpha
from mattekd.ratios import safe_ratio

Matte = tuple[np.ndarray, np.ndarray]
"""A foreground (H, W, 3) and an alpha (H, W), in uint8."""

NAN = "The network's result is NaN: its weights are damaged, or overflow."
_TILE = 8
_TILES_AT_ONCE = 256
"""Their floats fit in a processor's cache."""
_HALF_A_LEVEL = 0.5 / 255


def shrink(frame: np.ndarray, ratio: float) -> np.ndarray:
    """Sample the places that the network's own resizing would."""
    if ratio == 1:
        return frame
    ratio = safe_ratio(size := frame.shape[:2], ratio)
    height, width = (int(side * ratio) for side in size)
    return np.ascontiguousarray(cv2.resize(frame, None, fx=ratio, fy=ratio)[:height, :width])


def lift(frame: np.ndarray, maps: np.ndarray, lean: bool) -> Matte:
    """Apply the maps (C, h, w) of lifting.py. Where the alpha is 0 or 255, the frame is kept."""
    maps, (height, width) = maps.astype(np.float32, copy=False), frame.shape[:2]
    if np.isnan(maps.sum()):
        raise MattekdError(NAN)
    fgr = cv2.copyMakeBorder(frame, 0, -height % _TILE, 0, -width % _TILE, cv2.BORDER_REPLICATE)
    rows, columns = _places(height, maps.shape[1]), _places(width, maps.shape[2])
    darkest, brightest = maps[1], maps[0] + maps[1]
    empty = _whole_tiles(np.maximum(darkest, brightest) < _HALF_A_LEVEL, rows, columns)
    solid = _whole_tiles(np.minimum(darkest, brightest) > 1 - _HALF_A_LEVEL, rows, columns)
    pha = np.repeat(np.repeat(solid * np.uint8(255), _TILE, 1), _TILE, 0)
    colours, alphas = (x.reshape(len(rows), _TILE, len(columns), -1) for x in (fgr, pha))
    for down, across in _in_parts(*np.nonzero(~(empty | solid))):
        places = np.tile(columns[across], _TILE), np.repeat(rows[down], _TILE, 1)
        fixed = cv2.convertMaps(*places, cv2.CV_32FC2)[0]
        large = np.stack([cv2.remap(x, fixed, None, cv2.INTER_LINEAR) for x in maps])[None]
        pixels = colours[down, :, across].reshape(len(down), -1, 3)
        planes = np.divide(cv2.split(pixels), 255, dtype=np.float32)[None]
        alpha = unclamped_alpha(planes, large).clip(0, 1)
        levels = cv2.convertScaleAbs(alpha[0, 0], alpha=255)
        alphas[down, :, across] = levels.reshape(len(down), _TILE, -1)
        if len(maps) > 2:
            soft = cv2.inRange(levels, np.array(1), np.array(254))
            cv2.copyTo(planes_to_bytes(foreground(planes, large, alpha, lean)[0]), soft, pixels)
            colours[down, :, across] = pixels.reshape(len(down), _TILE, -1)
    return np.ascontiguousarray(fgr[:height, :width]), np.ascontiguousarray(pha[:height, :width])


def composite(matte: Matte, scene: np.ndarray) -> np.ndarray:
    """Put the foreground on a picture of its size."""
    fgr, pha = matte
    result = cv2.copyTo(fgr, pha, scene.copy())
    if (soft := cv2.findNonZero(cv2.inRange(pha, np.array(1), np.array(254)))) is not None:
        places = soft.reshape(-1, 2) @ np.array([1, pha.shape[1]])
        share = pha.take(places)[None] * np.float32(1 / 255)
        layers = (x.reshape(-1, 3).take(places, 0)[None] for x in (fgr, scene))
        result.reshape(-1, 3)[places] = cv2.blendLinear(*layers, share, 1 - share)[0]
    return result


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


def _in_parts(down: np.ndarray, across: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for first in range(0, len(down), _TILES_AT_ONCE):
        yield down[first : first + _TILES_AT_ONCE], across[first : first + _TILES_AT_ONCE]
