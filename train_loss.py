"""The matting and segmentation losses of RobustVideoMatting (Lin et al., 2021).

They are computed in fp32 or better, whatever the precision of their arguments.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["coarse_matting_loss", "matting_loss", "segmentation_loss"]


def matting_loss(
    pred_fgr: Tensor,
    pred_pha: Tensor,
    true_fgr: Tensor,
    true_pha: Tensor,
    lvl: int = 5,
    hard_share: float = 1,
) -> dict[str, Tensor]:
    """Return the five terms and their `total`.

    Foregrounds are (B, T, 3, H, W) and alphas (B, T, 1, H, W); `lvl` is the pyramid's depth.
    `pha_l1` counts only the `hard_share` of each frame's pixels that have the largest error.
    """
    if lvl < 1:
        raise ValueError(f"lvl must be at least 1, not {lvl}")
    # Every term is a norm of something linear in the images, so the errors are taken once.
    pha_error = _error(pred_pha, true_pha)
    fgr_error = _error(pred_fgr, true_fgr) * (true_pha > 0)
    loss = {
        "pha_l1": hardest_mean(pha_error.abs(), hard_share),
        "pha_laplacian": _laplacian(pha_error.flatten(0, -4), lvl),
        "pha_coherence": _coherence(pha_error),
        "fgr_l1": fgr_error.abs().mean(),
        "fgr_coherence": _coherence(fgr_error),
    }
    return {**loss, "total": torch.stack(list(loss.values())).sum()}


def coarse_matting_loss(
    coarse_fgr: Tensor, coarse_pha: Tensor, true_fgr: Tensor, true_pha: Tensor
) -> Tensor:
    """Return the total loss of BiMatting's coarse prediction against the full-size truth."""

    def shrink(clip: Tensor) -> Tensor:
        small = F.interpolate(clip.flatten(0, 1), coarse_pha.shape[-2:], mode="bilinear")
        return small.unflatten(0, clip.shape[:2])

    return matting_loss(coarse_fgr, coarse_pha, shrink(true_fgr), shrink(true_pha), lvl=1)["total"]


def segmentation_loss(pred_seg: Tensor, true_seg: Tensor, counted: Tensor | None = None) -> Tensor:
    """Return the mean binary cross-entropy of logits against a mask, all (B, T, 1, H, W).

    Pixels where `counted` is false add nothing, but still count in the mean's divisor, so that the
    loss does not depend on how a batch is spread over ranks.
    """
    logits = _at_least_fp32(pred_seg)
    weights = None if counted is None else counted.to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, true_seg.to(logits.dtype), weights)


def hardest_mean(error: Tensor, share: float) -> Tensor:
    """Average the largest errors of each frame of (B, T, C, H, W)."""
    if not 0 < share <= 1:
        raise ValueError(f"share must be above 0 and at most 1, not {share}")
    if share == 1:
        return error.mean()
    pixels = error.flatten(2)
    return pixels.topk(max(round(share * pixels.shape[2]), 1), sorted=False).values.mean()


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _error(pred: Tensor, true: Tensor) -> Tensor:
    if pred.ndim != 5 or pred.shape != true.shape:
        raise ValueError(
            "Prediction and truth must have one shape (B, T, C, H, W), "
            f"not {tuple(pred.shape)} and {tuple(true.shape)}"
        )
    return _at_least_fp32(pred) - _at_least_fp32(true)


def _coherence(error: Tensor) -> Tensor:
    if error.shape[1] == 1:
        return error.new_zeros(())
    return 5 * error.diff(dim=1).square().mean()


def _laplacian(image: Tensor, levels: int) -> Tensor:
    # Frames as channels: a depthwise convolution is fast, and is never lowered to TF32.
    image = image.flatten(0, 1)[None]
    terms = [image.new_zeros(())]
    for level in range(levels):
        height, width = (side - side % 2 for side in image.shape[-2:])
        if min(height, width) < 4:
            break
        if image.shape[-2:] != (height, width):
            image = image[..., :height, :width]
        down = _blur(image, stride=2)
        spread = F.pad(down[..., None, :, None], (0, 1, 0, 0, 0, 1)).view(image.shape)
        detail = image.sub(_blur(spread, stride=1), alpha=4)
        terms.append(detail.abs().mean() * (2**level / levels))
        image = down
    return torch.stack(terms).sum()


def _blur(image: Tensor, stride: int) -> Tensor:
    channels = image.shape[1]
    kernel = _binomial_filter(image.device, image.dtype).expand(channels, 1, 5, 5)
    with torch.autocast(image.device.type, enabled=False):
        return F.conv2d(
            F.pad(image, (2,) * 4, mode="reflect"), kernel, None, stride, 0, 1, channels
        )


@cache
@torch.inference_mode(False)
def _binomial_filter(device: torch.device, dtype: torch.dtype) -> Tensor:
    row = torch.tensor([1, 4, 6, 4, 1], device=device, dtype=dtype) / 16
    return row.outer(row)
