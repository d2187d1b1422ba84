"""Putting a trained network to use: matting files, scoring it, and exporting it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mattekd.export.bits import export_bits
    from mattekd.export.onnx import export_onnx
    from mattekd.inference.stream import MattingStream
    from mattekd.inference.video import matte_video

__all__ = ["MattingStream", "export_bits", "export_onnx", "matte_video"]

_MODULES = {
    "MattingStream": "inference.stream",
    "export_bits": "export.bits",
    "export_onnx": "export.onnx",
    "matte_video": "inference.video",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # On first use, so that a program that runs an exported network imports no torch.
        if name in _MODULES:
            return getattr(import_module(f"mattekd.{_MODULES[name]}"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
