"""Opening a model file of any kind."""

from pathlib import Path

import torch

from mattekd.errors import MattekdError, first_line
from mattekd.inference.predictors import ExportPredictor, Predictor, TorchPredictor, load_for_use
from mattekd.inference.runners import EXPORT_SUFFIXES, open_export

_HALVES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_predictor(
    checkpoint: Path, device: str | None = None, variant: str | None = None, precision: str = "fp32"
) -> Predictor:
    if precision not in _HALVES:
        raise MattekdError(f"--precision is one of {', '.join(_HALVES)}, not {precision}.")
    if checkpoint.suffix.lower() in EXPORT_SUFFIXES:
        if _HALVES[precision]:
            raise MattekdError(
                f"{checkpoint} has its precision built in, so leave out --precision."
            )
        return ExportPredictor(open_export(checkpoint, device, torch.get_num_threads()))
    network = load_for_use(checkpoint, variant)
    return TorchPredictor(network, _choose_device(device), _HALVES[precision])


def _choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise MattekdError(f"--device {name} cannot be used: {first_line(error)}") from error
    return device
