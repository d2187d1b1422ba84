"""Running an exported network on arrays, with no need of torch."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from mattekd.errors import MattekdError
from mattekd.inference.band import NAN, Matte, lift, planes_to_bytes, shrink, to_planes
from mattekd.inference.onnx_session import OnnxSession
from mattekd.lifting import MAPS
from mattekd.media.images import Size
from mattekd.ratios import default_ratio


class OnnxModel(OnnxSession):
    """An ONNX file and its memory of one clip, with the methods of `BitsModel`."""

    _states: list[np.ndarray] | None = None

    def reset(self) -> None:
        self._states = None

    def matte(self, frame: np.ndarray, ratio: float | None) -> Matte:
        size, is_lean = (frame.shape[1], frame.shape[0]), self.maps_name == MAPS[True]
        if self.fixed_size and size != self.fixed_size:
            return _matte_fitted(partial(self.matte, ratio=ratio), frame, self.fixed_size)
        shrunk_by = ratio or default_ratio(size, self.frame_size)
        if self.maps_name and (is_lean or shrunk_by < 1):
            feed = self.feed(shrink(frame, shrunk_by)[None], self._states_now(), 1)
            maps, self._states = self.run_for_maps(feed)
            return lift(frame, maps[0], is_lean)
        fgr, pha = self.matte_floats(to_planes(frame), ratio)
        if np.isnan(pha.sum()):
            raise MattekdError(NAN)
        return planes_to_bytes(fgr) if self.has_foreground else frame, planes_to_bytes(pha)

    def matte_floats(
        self, planes: np.ndarray, ratio: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        feed = self.feed(planes[None], self._states_now(), ratio)
        fgr, pha, self._states = self.run(feed)
        return fgr[0], pha[0]

    def _states_now(self) -> list[np.ndarray]:
        return self._states or self.first_states()


def matte_resized(matte: Callable[[np.ndarray], Matte], frame: np.ndarray, size: Size) -> Matte:
    """Matte a resized frame, and plainly resize its alpha back."""
    alpha = matte(cv2.resize(frame, size))[1]
    return frame, cv2.resize(alpha, (frame.shape[1], frame.shape[0]))


def _matte_fitted(matte: Callable[[np.ndarray], Matte], frame: np.ndarray, size: Size) -> Matte:
    """Fit a frame into the only size that a file takes, with bars so that it keeps its shape."""
    scale = min(size[0] / frame.shape[1], size[1] / frame.shape[0])
    width, height = (max(round(side * scale), 1) for side in frame.shape[1::-1])
    left, top = (size[0] - width) // 2, size[1] - height  # People stand on the lower edge.

    def with_bars(small: np.ndarray) -> Matte:
        bars = top, 0, left, size[0] - width - left
        fgr, pha = matte(cv2.copyMakeBorder(small, *bars, cv2.BORDER_CONSTANT))
        return fgr, pha[top:, left : left + width]

    return matte_resized(with_bars, frame, (width, height))
