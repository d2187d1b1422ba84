"""Matting one 8-bit frame at a time. For an exported network, nothing here imports torch."""

from os import PathLike

import numpy as np

from mattekd.errors import BadValueError
from mattekd.inference.loading import load_predictor
from mattekd.paths import user_path
from mattekd.ratios import require_enough_pixels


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
        self._model = load_predictor(user_path(checkpoint), device, threads=threads)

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
        size = frame.shape[1], frame.shape[0]
        require_enough_pixels(size, self._ratio or self._model.default_ratio(size))
        return self._model.matte(np.ascontiguousarray(frame), self._ratio)

    def reset(self) -> None:
        """Forget the earlier frames, as after a cut."""
        self._model.reset()
