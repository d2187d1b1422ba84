"""The matting and segmentation losses of RobustVideoMatting (Lin et al., 2021).

They are computed in fp32 or better, whatever the precision of their arguments.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["coarse_matting_loss", "matting_loss", "segmentation_loss"]


def matting_loss(
    pred_fgr: Tensor, pred_pha: Tensor, true_fgr: Tensor, true_pha: Tensor, lvl: int = 5
) -> dict[str, Tensor]:
    """Return the five terms and their `total`.

    Foregrounds are (B, T, 3, H, W) and alphas (B, T, 1, H, W); `lvl` is the pyramid's depth.
    """
    if lvl < 1:
        raise ValueError(f"lvl must be at least 1, not {lvl}")
    # Every term is a norm of something linear in the images, so the errors are taken once.
    pha_error = _error(pred_pha, true_pha)
    fgr_error = _error(pred_fgr, true_fgr) * (true_pha > 0)
    loss = {
        "pha_l1": pha_error.abs().mean(),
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


def segmentation_loss(pred_seg: Tensor, true_seg: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of logits against a mask, both (B, T, 1, H, W)."""
    logits = _at_least_fp32(pred_seg)
    return F.binary_cross_entropy_with_logits(logits, true_seg.to(logits.dtype))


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
    total = image.new_zeros(())
    for level in range(levels):
        height, width = (side - side % 2 for side in image.shape[-2:])
        if min(height, width) < 4:
            break
        image = image[..., :height, :width]
        down = _blur(image, stride=2)
        spread = torch.zeros_like(image)
        spread[..., ::2, ::2] = 4 * down
        total = total + 2**level * (image - _blur(spread, stride=1)).abs().mean()
        image = down
    return total / levels


def _blur(image: Tensor, stride: int) -> Tensor:
    """Apply the 5x5 binomial filter, which is four 2x2 means in a row.

    Unlike a convolution, pooling is never lowered to 16 bits by autocast or to TF32 by cuDNN.
    """
    image = F.pad(image, (2, 2, 2, 2), mode="reflect")
    for step in (1, 1, 1, stride):
        image = F.avg_pool2d(image, 2, stride=step)
    return image
