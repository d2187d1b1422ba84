"""Running weights in torch. An exported network needs nothing of this."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from mattekd.errors import MattekdError, first_line
from mattekd.inference.band import NAN, lift, planes_to_bytes, shrink
from mattekd.inference.predictors import DeferredMattes, Predictor
from mattekd.model import load_network
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.network import Network, matte, small_maps
from mattekd.model.quantize import bake

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
HALVES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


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
        """Return the foreground and the alpha of the next frames (T, 3, H, W), all in floats."""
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


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise MattekdError(f"--device {name} cannot be used: {first_line(error)}") from error
    return device


@contextmanager
def sharing_threads(sharers: int) -> Iterator[None]:
    """Divide torch's threads among some of ours, whose full teams would hold each other up."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before // sharers, 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)
