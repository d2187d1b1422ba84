"""Opening any kind of model file. Only weights need torch."""

from pathlib import Path

from mattekd.cores import default_threads
from mattekd.errors import BadValueError, MattekdError
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.predictors import ExportPredictor, Predictor
from mattekd.inference.runners import OnnxModel


def load_predictor(
    path: Path,
    device: str | None = None,
    variant: str | None = None,
    precision: str = "fp32",
    threads: int | None = None,
) -> Predictor:
    """`threads` are those of an export. Weights use torch's."""
    if (suffix := path.suffix.lower()) not in (".onnx", ".bits"):
        from mattekd.inference.in_torch import HALVES, TorchPredictor, choose_device, load_for_use

        return TorchPredictor(load_for_use(path, variant), choose_device(device), HALVES[precision])
    if precision != "fp32":
        raise MattekdError(f"{path} has its precision built in, so leave out --precision.")
    if suffix == ".onnx":
        return ExportPredictor(OnnxModel(path, device or "cpu", threads or default_threads()))
    if device not in (None, "cpu"):
        raise BadValueError(f"A .bits file runs on the CPU, not on --device {device}.")
    return ExportPredictor(BitsModel(path, threads or default_threads()))
