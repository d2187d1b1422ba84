"""Running a network on a stream of 8-bit frames. It needs no torch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mattekd.inference.band import Matte
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.runners import OnnxModel, matte_resized
from mattekd.media.images import Size
from mattekd.ratios import default_ratio, scaled

if TYPE_CHECKING:
    from torch import Tensor

DeferredMattes = Callable[[], list[Matte]]
"""Finishes some frames, on any thread."""


class Predictor(ABC):
    """A network that remembers the frames so far."""

    frame_size: int | None = None
    fixed_size: Size | None = None
    """The only size that it takes, if that is built in. Then so is its ratio."""
    has_foreground = True
    """If not, the frame itself stands in for it."""

    def default_ratio(self, size: Size) -> float:
        """Return what a ratio of None stands for."""
        return default_ratio(size, self.frame_size)

    @abstractmethod
    def reset(self) -> None:
        """Forget them."""

    @abstractmethod
    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        """Take the next frames (H, W, 3) in uint8, and do what the following ones wait for."""

    def matte(self, frame: np.ndarray, ratio: float | None) -> Matte:
        return self.begin([frame], ratio)()[0]


class ExportPredictor(Predictor):
    def __init__(self, model: OnnxModel | BitsModel) -> None:
        self._model, self.frame_size = model, model.frame_size
        self.fixed_size, self.has_foreground = model.fixed_size, model.has_foreground

    def __copy__(self) -> "ExportPredictor":
        return ExportPredictor(copy.copy(self._model))

    def reset(self) -> None:
        self._model.reset()

    def __call__(self, src: "Tensor", ratio: float | None) -> tuple["Tensor", "Tensor"]:
        """As a `TorchPredictor` does, to check an export against its weights."""
        frames = [self._model.matte_floats(planes, ratio) for planes in src.numpy()]
        fgr, pha = (src.new_tensor(np.stack(x)) for x in zip(*frames, strict=True))
        return fgr, pha

    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        mattes = [self._model.matte(frame, ratio) for frame in frames]
        return lambda: mattes


class ResizingPredictor(Predictor):
    """What anyone can do with any network: resize the frame, and resize its alpha back."""

    has_foreground = False

    def __init__(self, inner: Predictor) -> None:
        self._inner, self.frame_size = inner, inner.frame_size

    def reset(self) -> None:
        self._inner.reset()

    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        size = frames[0].shape[1], frames[0].shape[0]
        small = scaled(size, ratio or self.default_ratio(size))
        mattes = [matte_resized(lambda x: self._inner.matte(x, 1), each, small) for each in frames]
        return lambda: mattes
