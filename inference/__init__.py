"""Putting a trained network to use: matting files, scoring it, and exporting it."""

from mattekd.inference.bits.matter import export_bits
from mattekd.inference.convert import matte_video
from mattekd.inference.export import export_onnx

__all__ = ["export_bits", "export_onnx", "matte_video"]
