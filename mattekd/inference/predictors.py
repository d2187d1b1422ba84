"""Running any kind of model file on a stream of frames."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from mattekd.errors import MattekdError, first_line, require
from mattekd.media.images import Size
from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.ops import rescale, safe_ratio
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.network import decode, matte

log = logging.getLogger(__name__)

_LONG_SIDE = 512
STATES = ("r1", "r2", "r3", "r4")
DeferredMatte = Callable[[], tuple[Tensor, Tensor]]
"""Returns a foreground and an alpha, on any thread."""


def default_ratio(size: Size) -> float:
    return min(_LONG_SIDE / max(size), 1)


def to_floats(frames: Sequence[np.ndarray] | np.ndarray, device: torch.device) -> Tensor:
    """Turn T of (H, W, C) uint8 into (T, C, H, W) in [0, 1]."""
    height, width, channels = frames[0].shape
    planes = np.empty((len(frames), channels, height, width), np.uint8)
    for frame, own in zip(frames, planes, strict=True):
        cv2.split(frame, list(own))  # Several times as fast as torch.
    return torch.from_numpy(planes).to(device).float().div_(255)


def to_bytes(frames: Tensor) -> list[np.ndarray]:
    """Turn (T, C, H, W) in [0, 1] into T of (H, W, C) uint8."""
    if not frames.is_cpu:
        return list(
            frames.mul(255).round_().to(torch.uint8).movedim(1, -1).contiguous().cpu().numpy()
        )
    planes = ([cv2.convertScaleAbs(plane, alpha=255) for plane in f] for f in frames.numpy())
    return [np.atleast_3d(cv2.merge(each)) for each in planes]


class Predictor(ABC):
    """A network that remembers the frames so far."""

    device = torch.device("cpu")
    fixed_size: Size | None = None
    """The only size that it takes, if that is built in. Then so is its ratio."""

    def default_ratio(self, size: Size) -> float:
        """Return what a ratio of None stands for."""
        return default_ratio(size)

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


class TorchPredictor(Predictor):
    def __init__(self, network: MattingNetwork, device: torch.device) -> None:
        self.network, self.device = network.to(device), device
        self.reset()

    def reset(self) -> None:
        self._states: Sequence[Tensor | None] = [None] * 4

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        return self.begin(src, ratio)()

    @torch.inference_mode()
    def begin(self, src: Tensor, ratio: float | None) -> DeferredMatte:
        ratio = ratio or self.default_ratio((src.shape[3], src.shape[2]))
        base = src if ratio == 1 else rescale(src, ratio)
        hidden, _, self._states = decode(self.network, base, self._states, len(src))
        return partial(torch.inference_mode()(matte), self.network, src, base, hidden)


class OnnxPredictor(Predictor):
    def __init__(self, path: Path, device: torch.device, content: bytes | None = None) -> None:
        """With `content`, the path is only the name that messages use."""
        runtime = require("onnxruntime", "onnx")
        provider = "CUDAExecutionProvider" if device.type == "cuda" else "CPUExecutionProvider"
        if provider not in runtime.get_available_providers():
            raise MattekdError(f"--device {device} needs onnxruntime-gpu for an ONNX file.")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        chosen = (provider, {"device_id": device.index or 0} if device.type == "cuda" else {})
        try:
            self._session = runtime.InferenceSession(
                content or path.read_bytes(), options, [chosen]
            )
        except Exception as error:  # ONNX Runtime's errors share no base.
            raise MattekdError(f"Cannot read {path} as ONNX: {first_line(error)}") from error
        self._path, self._inputs = path, {each.name: each for each in self._session.get_inputs()}
        if not {"src", *(f"{state}i" for state in STATES)} <= self._inputs.keys():
            raise MattekdError(
                f"{path} is not a matting network: it takes {', '.join(self._inputs)}."
            )
        self._dtype = np.float16 if "16" in self._inputs["src"].type else np.float32
        height, width = self._inputs["src"].shape[2:]
        self.fixed_size = (width, height) if isinstance(height, int) else None
        self.reset()

    def reset(self) -> None:
        shapes = (self._inputs[f"{state}i"].shape for state in STATES)
        self._states = [
            np.zeros(shape if all(isinstance(n, int) for n in shape) else (1,) * 4, self._dtype)
            for shape in shapes
        ]

    def __call__(self, src: Tensor, ratio: float | None) -> tuple[Tensor, Tensor]:
        if self.fixed_size and self.fixed_size != (src.shape[3], src.shape[2]):
            width, height = self.fixed_size
            raise MattekdError(
                f"{self._path} takes frames of {width}×{height}. "
                f"Add --input-resize {width} {height}."
            )
        feed: dict[str, np.ndarray] = {}
        if "downsample_ratio" in self._inputs:
            ratio = ratio or self.default_ratio((src.shape[3], src.shape[2]))
            feed["downsample_ratio"] = np.array([safe_ratio(src.shape[2:], ratio)], np.float32)
        elif ratio is not None:
            raise MattekdError(
                f"{self._path} has its ratio built in. Leave --downsample-ratio out."
            )
        images = []
        for frame in src.numpy().astype(self._dtype, copy=False):
            feed |= {f"{name}i": state for name, state in zip(STATES, self._states, strict=True)}
            names = ["fgr", "pha", *(f"{state}o" for state in STATES)]
            fgr, pha, *self._states = self._session.run(names, feed | {"src": frame[None]})
            images.append((fgr, pha))
        fgr, pha = (torch.from_numpy(np.concatenate(x)).float() for x in zip(*images, strict=True))
        return fgr, pha


def load_for_use(checkpoint: Path, variant: str | None = None) -> MattingNetwork:
    """Load a network. A refiner that was never trained gives way to one that needs no training."""
    network = load_network(checkpoint).requires_grad_(False)
    if variant not in (None, network.variant):
        raise MattekdError(f"{checkpoint} holds a {network.variant}, not a {variant}.")
    if isinstance(network.refiner, DeepGuidedFilter) and network.refiner.is_untrained():
        log.warning("The refiner was never trained (--train-hr), so a plain guided filter is used.")
        network.refiner = FastGuidedFilter()
    return network
