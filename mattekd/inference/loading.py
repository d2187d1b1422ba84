"""Opening a model file of any kind."""

from pathlib import Path

import torch

from mattekd.errors import MattekdError, first_line
from mattekd.inference.bits.native import check_device
from mattekd.inference.bits.predictor import BitsPredictor
from mattekd.inference.predictors import OnnxPredictor, Predictor, TorchPredictor, load_for_use


def load_predictor(
    checkpoint: Path, device: str | None = None, variant: str | None = None
) -> Predictor:
    match checkpoint.suffix.lower():
        case ".onnx":
            return OnnxPredictor(checkpoint, _choose_device(device or "cpu"))
        case ".bits":
            check_device(device)
            return BitsPredictor(checkpoint)
    return TorchPredictor(load_for_use(checkpoint, variant), _choose_device(device))


def _choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise MattekdError(f"--device {name} cannot be used: {first_line(error)}") from error
    return device
