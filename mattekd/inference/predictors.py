"""Opening any kind of model file, and running it on a stream of frames."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from mattekd.errors import MattekdError, first_line
from mattekd.inference.bits.native import BitsModel
from mattekd.inference.runners import EXPORT_SUFFIXES, OnnxModel, open_export, planes_to_bytes
from mattekd.media.images import Size
from mattekd.model import load_network
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.network import Network, matte
from mattekd.model.quantize import bake
from mattekd.ratios import default_ratio

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
_HALVES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}

DeferredMatte = Callable[[], tuple[Tensor, Tensor]]
"""Returns a foreground and an alpha, on any thread."""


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
        raise MattekdError("The network's result is NaN: its weights are damaged, or overflow.")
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
        """Return the foreground and the alpha of the next frames (T, 3, H, W)."""

    def begin(self, src: Tensor, ratio: float | None) -> DeferredMatte:
        """Do what the following frames wait for, and return the rest of the call."""
        result = self(src, ratio)
        return lambda: result

    def matte(self, frame: np.ndarray, ratio: float | None) -> tuple[np.ndarray, np.ndarray]:
        """Take the next frame (H, W, 3) in uint8, and return its foreground and alpha (H, W)."""
        fgr, pha = self(to_floats([frame], self.device), ratio)
        return to_bytes(fgr)[0], to_bytes(pha)[0][..., 0]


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

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        return self.begin(src, ratio)()

    @torch.inference_mode()
    def begin(self, src: Tensor, ratio: float | None) -> DeferredMatte:
        ratio = ratio or self.default_ratio((src.shape[3], src.shape[2]))
        base = src if ratio == 1 else rescale(src, ratio)
        with torch.autocast(self.device.type, self._half) if self._half else nullcontext():
            hidden, _, self._states = self.network.decode(base, self._states, len(src))
        return partial(torch.inference_mode()(matte), self.network, src, base, hidden.float())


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
        # One frame is not copied, which would count in its time.
        fgr, pha = (np.stack(x) if len(x) > 1 else x[0][None] for x in zip(*frames, strict=True))
        return torch.from_numpy(fgr).float(), torch.from_numpy(pha).float()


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
