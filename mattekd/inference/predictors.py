"""Opening any kind of model file, and running it on a stream of frames."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from mattekd.errors import MattekdError, first_line
from mattekd.inference.band import NAN, Matte, lift, planes_to_bytes, shrink
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.runners import EXPORT_SUFFIXES, OnnxModel, matte_resized, open_export
from mattekd.media.images import Size
from mattekd.model import load_network
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.network import Network, matte, small_maps
from mattekd.model.quantize import bake
from mattekd.ratios import default_ratio, scaled

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_HALVES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}

DeferredMattes = Callable[[], list[Matte]]
"""Finishes some frames, on any thread."""


def to_floats(frames: Sequence[np.ndarray] | np.ndarray, device: torch.device = CPU) -> Tensor:
    """Turn T of (H, W, C) uint8 into (T, C, H, W) in [0, 1]."""
    height, width, channels = frames[0].shape
    planes = np.empty((len(frames), channels, height, width), np.uint8)
    for frame, own in zip(frames, planes, strict=True):
        cv2.split(frame, list(own))  # Several times as fast as torch.
    return torch.from_numpy(planes).to(device).float().div_(255)


def to_bytes(frames: Tensor) -> list[np.ndarray]:
    """Turn (T, C, H, W) in [0, 1] into T of (H, W, C) uint8."""
    if frames.sum().isnan():
        raise MattekdError(NAN)
    if not frames.is_cpu:
        return list(
            frames.mul(255).round_().to(torch.uint8).movedim(1, -1).contiguous().cpu().numpy()
        )
    return [np.atleast_3d(planes_to_bytes(planes)) for planes in frames.numpy()]


class Predictor(ABC):
    """A network that remembers the frames so far."""

    device = CPU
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
    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        """Return the foreground and the alpha of the next frames (T, 3, H, W), all in floats."""

    @abstractmethod
    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        """Take the next frames (H, W, 3) in uint8, and do what the following ones wait for."""

    def matte(self, frame: np.ndarray, ratio: float | None) -> Matte:
        return self.begin([frame], ratio)()[0]


class TorchPredictor(Predictor):
    def __init__(
        self, network: Network, device: torch.device = CPU, half: torch.dtype | None = None
    ) -> None:
        """With `half`, the network but for its refiner computes in that type."""
        self.network, self.device, self._half = network.to(device), device, half
        self.frame_size = network.frame_size
        self.reset()

    def reset(self) -> None:
        self._states: Sequence[Tensor | None] = ()

    @torch.inference_mode()
    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        ratio = ratio or self.default_ratio((src.shape[3], src.shape[2]))
        base = src if ratio == 1 else rescale(src, ratio)
        return matte(self.network, src, base, self._decode(base))

    @torch.inference_mode()
    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        ratio, lean = ratio or self.default_ratio(frames[0].shape[1::-1]), self.network.lean
        base = torch.from_numpy(np.stack([shrink(each, ratio) for each in frames])).to(self.device)
        if ratio == 1 and not lean:
            fgr, pha = map(to_bytes, self(base, 1))
            return lambda: [(f, a[..., 0]) for f, a in zip(fgr, pha, strict=True)]
        maps = small_maps(self.network, base, self._decode(base)).contiguous().cpu().numpy()
        return lambda: [lift(*each, lean) for each in zip(frames, maps, strict=True)]

    def _decode(self, base: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self._half) if self._half else nullcontext():
            hidden, _, self._states = self.network.decode(base, self._states, len(base))
        return hidden.float()


class ExportPredictor(Predictor):
    def __init__(self, model: OnnxModel | BitsModel) -> None:
        self._model, self.frame_size = model, model.frame_size
        self.fixed_size, self.has_foreground = model.fixed_size, model.has_foreground

    def __copy__(self) -> "ExportPredictor":
        return ExportPredictor(copy.copy(self._model))

    def reset(self) -> None:
        self._model.reset()

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        frames = [self._model.matte_floats(planes, ratio) for planes in src.numpy()]
        fgr, pha = (torch.from_numpy(np.stack(x)).float() for x in zip(*frames, strict=True))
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

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        alphas = [pha[..., None] for _, pha in self.begin(to_bytes(src), ratio)()]
        return src, to_floats(alphas)

    def begin(self, frames: Sequence[np.ndarray], ratio: float | None) -> DeferredMattes:
        size = frames[0].shape[1], frames[0].shape[0]
        small = scaled(size, ratio or self.default_ratio(size))
        mattes = [matte_resized(lambda x: self._inner.matte(x, 1), each, small) for each in frames]
        return lambda: mattes


def load_predictor(
    checkpoint: Path, device: str | None = None, variant: str | None = None, precision: str = "fp32"
) -> Predictor:
    if checkpoint.suffix.lower() in EXPORT_SUFFIXES:
        if _HALVES[precision]:
            raise MattekdError(
                f"{checkpoint} has its precision built in, so leave out --precision."
            )
        return ExportPredictor(open_export(checkpoint, device, torch.get_num_threads()))
    network = load_for_use(checkpoint, variant)
    return TorchPredictor(network, _choose_device(device), _HALVES[precision])


def load_for_use(checkpoint: Path, variant: str | None = None) -> Network:
    """Load a network. A refiner that was never trained gives way to one that needs no training."""
    network = load_network(checkpoint).requires_grad_(False)
    if variant not in (None, network.variant):
        raise MattekdError(f"{checkpoint} holds a {network.variant}, not a {variant}.")
    if isinstance(network.refiner, DeepGuidedFilter) and network.refiner.is_untrained():
        log.warning("The refiner was never trained (--train-hr), so a plain guided filter is used.")
        network.refiner = FastGuidedFilter()
    bake(network)
    return network


def _choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise MattekdError(f"--device {name} cannot be used: {first_line(error)}") from error
    return device
