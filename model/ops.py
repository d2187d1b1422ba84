"""Tensor helpers that the network's parts share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (N, C, H, W) bilinearly, without antialiasing."""
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=False)


def rescale(x: Tensor, factor: float) -> Tensor:
    """Like `resize`, but the sampling grid follows the factor and not the rounded size."""
    return F.interpolate(
        x, scale_factor=factor, mode="bilinear", align_corners=False, recompute_scale_factor=False
    )


def halve(x: Tensor) -> Tensor:
    """Average 2x2 cells. An odd side is rounded up."""
    return F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)


def normalize(rgb: Tensor) -> Tensor:
    """Standardise (N, 3, H, W) by ImageNet's statistics."""
    # Scalars, since a buffer would be rounded by .half() and a new tensor copied on every call.
    channels = zip(rgb.split(1, dim=1), _IMAGENET_MEAN, _IMAGENET_STD, strict=True)
    return torch.cat([(channel - mean) / std for channel, mean, std in channels], dim=1)


def at_least_fp32(x: Tensor) -> Tensor:
    """Cast 16-bit values up, and leave float64 as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
