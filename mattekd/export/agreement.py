"""Checking an exported network against PyTorch."""

import torch
from torch import Tensor

from mattekd.dataset.sources import synthetic
from mattekd.errors import MattekdError
from mattekd.inference.in_torch import TorchPredictor, to_floats
from mattekd.inference.predictors import ExportPredictor
from mattekd.media.images import Size
from mattekd.model.blocks.layers import Sign
from mattekd.model.network import Network
from mattekd.model.quantize import roundings

_FRAMES = 5
_CASES = (((160, 96), 1.0), ((203, 301), 0.5))


def check_agreement(
    network: Network,
    exported: ExportPredictor,
    fixed: tuple[Size, float] | None = None,
    half: bool = False,
) -> float:
    """Return the largest difference on some clips; for signs or 16 bits, the mean one."""
    errors, original = [], TorchPredictor(network)
    kept = slice(0 if exported.has_foreground else 3, None)
    for size, ratio in [fixed] if fixed else _CASES:
        src = to_floats(synthetic.example_clip(size, _FRAMES))
        expected = _play(original, src, ratio)[:, kept]
        difference = (_play(exported, src, None if fixed else ratio)[:, kept] - expected).abs()
        error, allowed = (difference.mean(), 0.01) if half else (difference.max(), 1e-3)
        if network.quantize and not half:  # Its steps and biases are stored in 16 bits.
            error, allowed = difference.mean(), 2e-4
        has_signs = any(isinstance(each, Sign) and each.binary for each in network.modules())
        if has_signs or any(each.activations for each in roundings(network)):
            # A rounding can flip an activation, so the yardstick is what one does to PyTorch.
            noise = torch.randn(src.shape, generator=torch.Generator().manual_seed(0))
            nudged = _play(original, src + noise * (1e-3 if half else 1e-5), ratio)[:, kept]
            error, allowed = difference.mean(), 2 * (nudged - expected).abs().mean().item() + 0.005
        if not error <= allowed:
            raise MattekdError(
                f"The export differs from PyTorch by {error:.2g} at {size[0]}×{size[1]}, where "
                f"{allowed:.2g} is allowed, so it was not written.{' Try fp32.' * half}"
            )
        errors.append(error.item())
    return max(errors)


def _play(predictor: TorchPredictor | ExportPredictor, src: Tensor, ratio: float | None) -> Tensor:
    """Matte a clip from its start, frame by frame, into RGBA (T, 4, H, W)."""
    predictor.reset()
    return torch.cat([torch.cat(predictor(frame, ratio), dim=1) for frame in src.split(1)])
