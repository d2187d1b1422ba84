"""Tensor helpers that the network's parts share.

Activations are (N, C, H, W) with the channels last in memory, where convolutions are fastest.
Splitting and joining go through that order, or torch would transpose them and their gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.ratios import safe_ratio

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def _is_traced() -> bool:
    """An exporter or a compiler chooses the order in memory by itself."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def crop(x: Tensor, size: Sequence[int]) -> Tensor:
    """Keep the top left. Even a slice that cuts nothing would copy its gradient."""
    if not torch.jit.is_tracing() and x.shape[-2:] == size:
        return x
    return x[..., : size[0], : size[1]]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def split_channels(x: Tensor) -> list[Tensor]:
    """Return the two halves."""
    if _is_traced():
        return list(x.chunk(2, dim=1))
    return [half.movedim(-1, 1) for half in x.movedim(1, -1).chunk(2, dim=-1)]


def join_channels(*parts: Tensor) -> Tensor:
    if _is_traced():
        return torch.cat(parts, dim=1)
    return torch.cat([part.movedim(1, -1) for part in parts], dim=-1).movedim(-1, 1)


def join_wide(parts: Sequence[Tensor]) -> Tensor:
    """Join channels, and hand back dense gradients: BatchNorm and resizing are slow on slices."""
    if len(parts) == 1:
        return parts[0]
    if _is_traced() or not (parts[0].requires_grad and torch.is_grad_enabled()):
        return join_channels(*parts)
    return _JoinWide.apply(*parts)


class _JoinWide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        return join_channels(*parts).detach()  # No longer a view, so it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(gradient.split(ctx.widths, dim=1), ctx.needs_input_grad, strict=True)
        return tuple(channels_last(part) if needed else None for part, needed in parts)


def split_frames(x: Tensor, frames: int) -> list[Tensor]:
    """Turn (B·T, C, H, W) into T of (B, C, H, W)."""
    if frames == 1:
        return [x]
    by_frame = x.movedim(1, -1).unflatten(0, (-1, frames)).unbind(1)
    return [frame.movedim(-1, 1) for frame in by_frame]


def join_frames(frames: Sequence[Tensor]) -> Tensor:
    if len(frames) == 1:
        return frames[0]
    return torch.stack([frame.movedim(1, -1) for frame in frames], 1).flatten(0, 1).movedim(-1, 1)


def blend(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    """Like `lerp`, which is exported as both of its formulas and a slow choice between them."""
    return start + share * (end - start) if _is_traced() else start.lerp(end, share)


def grey(rgb: Tensor) -> Tensor:
    """Average the channels of (N, 3, H, W). ONNX Runtime adds far faster than it reduces."""
    if not torch.jit.is_tracing():
        return rgb.mean(dim=1, keepdim=True)
    red, green, blue = rgb.split([1, 1, 1], dim=1)
    return (red + green + blue) * (1 / 3)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (N, C, H, W) bilinearly, without antialiasing."""
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=False)


def rescale(x: Tensor, factor: float) -> Tensor:
    """Like `resize`, but the sampling grid follows the factor and not the rounded size."""
    if factor < 1:
        factor = safe_ratio(x.shape[-2:], factor)
    return F.interpolate(
        x, scale_factor=factor, mode="bilinear", align_corners=False, recompute_scale_factor=False
    )


def halve(x: Tensor) -> Tensor:
    """Average 2x2 cells. An odd side is rounded up."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():  # WebGPU has no `ceil_mode`.
        return F.avg_pool2d(F.pad(x, (0, 1, 0, 1), mode="replicate"), 2)
    return F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)


def normalize(
    rgb: Tensor, means: Sequence[float] = IMAGENET_MEAN, stds: Sequence[float] = IMAGENET_STD
) -> Tensor:
    """Standardise (N, 3, H, W), by default with ImageNet's statistics."""
    # Scalars, since a buffer would be rounded by .half() and a new tensor copied on every call.
    channels = zip(rgb.split(1, dim=1), means, stds, strict=True)
    return join_channels(*((channel - mean) / std for channel, mean, std in channels))


def at_least_fp32(x: Tensor) -> Tensor:
    """Cast 16-bit values up, and leave float64 as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
