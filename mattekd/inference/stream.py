"""Matting one 8-bit frame at a time. For an exported network, nothing here imports torch."""

from os import PathLike
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from mattekd.errors import BadValueError
from mattekd.inference.bits.native import BitsModel, check_device
from mattekd.inference.onnx_session import OnnxSession
from mattekd.paths import user_path

_SMALLEST_SIDE = 16


class _Runner(Protocol):
    def reset(self) -> None: ...

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]: ...


class MattingStream:
    """Mattes the frames of one video or camera in turn, and remembers the earlier ones.

    Args:
        checkpoint: Weights, an engine checkpoint, an `.onnx` file or a `.bits` file.
        downsample_ratio: The network sees each frame shrunk by this factor. By default it is
            chosen as in `mattekd infer`.
        device: "cpu", "cuda" or "cuda:N". By default only weights take a GPU.
        threads: The CPU threads of an exported network. Weights use torch's.
    """

    def __init__(
        self,
        checkpoint: str | PathLike[str],
        *,
        downsample_ratio: float | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        if downsample_ratio is not None and not 0 < downsample_ratio <= 1:
            raise BadValueError("downsample_ratio must be above 0 and at most 1.")
        if threads is not None and not 1 <= threads <= 1024:
            raise BadValueError("threads must be from 1 to 1024.")
        self._ratio, self._shape = downsample_ratio, tuple[int, ...]()
        path = user_path(checkpoint)
        self._runner: _Runner
        if path.suffix.lower() == ".onnx":
            self._runner = _Onnx(OnnxSession(path, device or "cpu", threads or 0))
        elif path.suffix.lower() == ".bits":
            check_device(device)
            self._runner = _Bits(BitsModel(path), threads or 0)
        else:
            self._runner = _Weights(path, device)

    def matte(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the foreground (H, W, 3) and the alpha (H, W) of an RGB frame (H, W, 3).

        All three are uint8. A frame of another size than the last one begins a new clip.
        """
        frame = np.asarray(frame)
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise BadValueError(
                f"A frame is RGB of shape (H, W, 3) and type uint8, not {frame.shape} of "
                f"{frame.dtype}."
            )
        if frame.shape != self._shape:
            self.reset()
            self._shape = frame.shape
        return self._runner.matte(np.ascontiguousarray(frame), self._ratio)

    def reset(self) -> None:
        """Forget the earlier frames, as after a cut."""
        self._runner.reset()


class _Onnx:
    def __init__(self, session: OnnxSession) -> None:
        self._session = session
        self.reset()

    def reset(self) -> None:
        self._states = self._session.first_states()

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        session, size = self._session, (frame.shape[1], frame.shape[0])
        if session.fixed_size is None:
            _check_size(size, ratio or session.default_ratio(size))
        elif size != session.fixed_size:
            raise BadValueError(
                "{} takes frames of {}×{}, not {}×{}.".format(
                    session.path, *session.fixed_size, *size
                )
            )
        src = np.divide(cv2.split(frame), 255, dtype=np.float32)[None]
        fgr, pha, self._states = session.run(session.feed(src, self._states, ratio))
        return _as_bytes(fgr[0]) if session.has_foreground else frame, _as_bytes(pha[0])


class _Bits:
    def __init__(self, model: BitsModel, threads: int) -> None:
        self._model = model
        model.set_threads(threads)

    def reset(self) -> None:
        self._model.reset()

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        size = frame.shape[1], frame.shape[0]
        _check_size(size, ratio or self._model.default_ratio(size))
        fgr, pha = self._model.matte(frame, ratio)
        assert fgr is not None
        return fgr, pha


class _Weights:
    def __init__(self, path: Path, device: str | None) -> None:
        from mattekd.inference.loading import load_predictor

        self._predictor = load_predictor(path, device)

    def reset(self) -> None:
        self._predictor.reset()

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        from mattekd.inference.predictors import to_bytes, to_floats

        predictor, size = self._predictor, (frame.shape[1], frame.shape[0])
        _check_size(size, ratio or predictor.default_ratio(size))
        fgr, pha = predictor(to_floats([frame], predictor.device), ratio)
        return to_bytes(fgr)[0], to_bytes(pha)[0][..., 0]


def _check_size(size: tuple[int, int], ratio: float) -> None:
    if min(size) * ratio < _SMALLEST_SIDE:
        raise BadValueError(
            f"A frame of {size[0]}×{size[1]}, at a ratio of {ratio:.3g}, leaves the network less "
            f"than {_SMALLEST_SIDE} pixels."
        )


def _as_bytes(planes: np.ndarray) -> np.ndarray:
    planes = planes.astype(np.float32, copy=False)
    return cv2.merge([cv2.convertScaleAbs(plane, alpha=255) for plane in planes])
