"""Putting a trained network to use: matting files, scoring it, and exporting it."""

from mattekd.inference.bits.predictor import export_bits
from mattekd.inference.export.onnx import export_onnx
from mattekd.inference.video import matte_video

__all__ = ["export_bits", "export_onnx", "matte_video"]
