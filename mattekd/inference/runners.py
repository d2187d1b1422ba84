"""Running an exported network on arrays, with no need of torch."""

from pathlib import Path

import cv2
import numpy as np

from mattekd.errors import BadValueError
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.onnx_session import OnnxSession

EXPORT_SUFFIXES = (".onnx", ".bits")


class OnnxModel(OnnxSession):
    """An ONNX file and its memory of one clip, with the methods of `BitsModel`."""

    _states: list[np.ndarray] | None = None

    def reset(self) -> None:
        self._states = None

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        fgr, pha = self.matte_floats(np.divide(cv2.split(frame), 255, dtype=np.float32), ratio)
        return planes_to_bytes(fgr) if self.has_foreground else frame, planes_to_bytes(pha)

    def matte_floats(
        self, planes: np.ndarray, ratio: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.fixed_size and self.fixed_size != (planes.shape[2], planes.shape[1]):
            width, height = self.fixed_size
            raise BadValueError(
                f"{self.path} takes frames of {width}×{height}. "
                f"Resize them, as with --input-resize {width} {height}."
            )
        feed = self.feed(planes[None], self._states or self.first_states(), ratio)
        fgr, pha, self._states = self.run(feed)
        return fgr[0], pha[0]


def open_export(path: Path, device: str | None, threads: int) -> OnnxModel | BitsModel:
    """0 threads means all."""
    if path.suffix.lower() == ".onnx":
        return OnnxModel(path, device or "cpu", threads)
    if device not in (None, "cpu"):
        raise BadValueError(f"A .bits file runs on the CPU, not on --device {device}.")
    return BitsModel(path, threads)


def planes_to_bytes(planes: np.ndarray) -> np.ndarray:
    """Turn (C, H, W) in [0, 1] into (H, W, C) uint8, or (H, W) if there is one channel."""
    planes = planes.astype(np.float32, copy=False)
    return cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in planes])
