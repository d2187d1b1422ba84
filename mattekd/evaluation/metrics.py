"""Pixel metrics. Each takes clips (..., T, C, H, W) in [0, 1] and gives a value a frame."""

import torch
from torch import Tensor

_FRAME = (-3, -2, -1)


def pha_mad(pred: Tensor, true: Tensor) -> Tensor:
    """Return 1000 × the mean absolute error."""
    return 1000 * (pred - true).abs().mean(_FRAME)


def pha_mse(pred: Tensor, true: Tensor) -> Tensor:
    """Return 1000 × the mean squared error."""
    return 1000 * (pred - true).square().mean(_FRAME)


def pha_dtssd(pred: Tensor, true: Tensor) -> Tensor:
    """Return 100 × the root mean square error of the change from the frame before; 0 at first."""
    error = pred - true
    before = torch.cat([error[..., :1, :, :, :], error[..., :-1, :, :, :]], dim=-4)
    return 100 * (error - before).square().mean(_FRAME).sqrt()


def fgr_mad(pred: Tensor, true: Tensor, true_pha: Tensor) -> Tensor:
    """Return 1000 × the mean absolute error where the true alpha is above 0; NaN if nowhere."""
    return 1000 * _foreground_mean((pred - true).abs(), true_pha)


def fgr_mse(pred: Tensor, true: Tensor, true_pha: Tensor) -> Tensor:
    """Return 1000 × the mean squared error where the true alpha is above 0; NaN if nowhere."""
    return 1000 * _foreground_mean((pred - true).square(), true_pha)


def _foreground_mean(error: Tensor, true_pha: Tensor) -> Tensor:
    inside = true_pha > 0
    return (error * inside).sum(_FRAME) / (inside.sum(_FRAME) * error.shape[-3])
