"""The gradient and connectivity errors of Rhemann et al. (2009), on 8-bit mattes.

Each takes clips (..., T, 1, H, W) in [0, 1] and gives a value a frame.
"""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from torch import Tensor

_SIGMA = 1.4
_OFFSETS = np.arange(-4, 5)
_GAUSSIAN = np.exp(-(_OFFSETS**2) / (2 * _SIGMA**2))
_SMOOTH = _GAUSSIAN / np.linalg.norm(_GAUSSIAN)
_DERIVE = _OFFSETS * _GAUSSIAN / np.linalg.norm(_OFFSETS * _GAUSSIAN)


def pha_grad(pred: Tensor, true: Tensor) -> Tensor:
    """Return the summed squared error of the gradient's magnitude, over 1000."""
    return _by_frame(lambda p, t: np.square(_slope(p) - _slope(t)).sum(), pred, true)


def pha_conn(pred: Tensor, true: Tensor) -> Tensor:
    """Return the summed error of connectivity, over 1000."""
    return _by_frame(_connectivity_error, pred, true)


def _by_frame(
    error: Callable[[np.ndarray, np.ndarray], float], pred: Tensor, true: Tensor
) -> Tensor:
    pred_frames, true_frames = (
        (255 * x.detach().reshape(-1, *x.shape[-2:])).round().to("cpu", torch.uint8).numpy()
        for x in (pred, true)
    )
    values = [error(p, t) / 1000 for p, t in zip(pred_frames, true_frames, strict=True)]
    return torch.tensor(values, dtype=torch.float64).reshape(pred.shape[:-3])


def _slope(matte: np.ndarray) -> np.ndarray:
    stretched = (matte - matte.min()) / max(int(np.ptp(matte)), 1)
    across = cv2.sepFilter2D(stretched, -1, _DERIVE, _SMOOTH, borderType=cv2.BORDER_REPLICATE)
    down = cv2.sepFilter2D(stretched, -1, _SMOOTH, _DERIVE, borderType=cv2.BORDER_REPLICATE)
    return cv2.magnitude(across, down)


def _connectivity_error(pred: np.ndarray, true: np.ndarray) -> float:
    # Whole numbers, so that a value equal to a threshold counts on every machine.
    both = 10 * np.minimum(pred, true).astype(np.int16)
    levels = np.zeros(pred.shape, dtype=np.uint8)
    connected = np.ones(pred.shape, dtype=bool)
    for tenths in range(1, 11):
        connected &= _largest_region(both >= 255 * tenths)
        levels += connected
    differs = pred != true
    level = levels[differs] / 10

    def phi(matte: np.ndarray) -> np.ndarray:
        distance = matte[differs] / 255 - level
        return np.where(distance >= 0.15, 1 - distance, 1)

    return float(np.abs(phi(pred) - phi(true)).sum())


def _largest_region(mask: np.ndarray) -> np.ndarray:
    if not mask.any():
        return mask
    _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    inside = labels[mask]
    # Looked up pixel by pixel, so that of equal regions the first in raster order wins.
    return labels == inside[np.bincount(inside)[inside].argmax()]
