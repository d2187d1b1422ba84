"""Applying corrected frames to a stream of mattes."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mattekd.errors import MattekdError, blaming
from mattekd.inference.band import Matte
from mattekd.inference.in_torch import TorchPredictor, to_bytes, to_floats
from mattekd.inference.options import InferOptions
from mattekd.inference.predictors import Predictor
from mattekd.media.images import read_image
from mattekd.media.readers import Reader, TimedFrame
from mattekd.model import MattingNetwork
from mattekd.model.blocks.ops import rescale, resize
from mattekd.model.keyframes.carrying import Appearance, carry, plain_change
from mattekd.model.keyframes.fusion import FusionNetwork, load_fusion
from mattekd.model.network import with_our_decoder
from mattekd.ratios import default_ratio

Matted = tuple[TimedFrame, Matte]


class _Key(NamedTuple):
    number: int
    seen: Appearance
    corrected: Tensor


def corrector_for(predictor: Predictor, source: Reader, options: InferOptions) -> "Corrector":
    """Refuse what is wrong with the keyframes before the clip is matted."""
    if not options.keyframes:
        raise MattekdError("--fusion-checkpoint needs a --keyframe.")
    if not isinstance(predictor, TorchPredictor):
        raise MattekdError("--keyframe reads the network's features: give weights, not an export.")
    network = with_our_decoder(predictor.network, "--keyframe")
    if not source.related:
        raise MattekdError("--keyframe needs a video or a folder of frames, not photographs.")
    for number, path in options.keyframes.items():
        with blaming(f"--keyframe {number}: "):
            if not 0 <= number < source.length:
                raise MattekdError(f"the clip's frames are 0 to {source.length - 1}.")
            read_image(path, "matte", source.size)
    with blaming("--fusion-checkpoint: "):
        file = options.fusion_checkpoint
        fusion = load_fusion(file).to(predictor.device) if file else None
    reach, ratio = options.keyframe_reach, options.downsample_ratio
    return Corrector(network, options.keyframes, reach, ratio, fusion)


@dataclass(frozen=True)
class Corrector:
    """Holds back only the frames that a keyframe yet to come will reach."""

    network: MattingNetwork
    keyframes: Mapping[int, Path]
    reach: int
    ratio: float | None
    fusion: FusionNetwork | None

    def __call__(self, stream: Iterable[Matted]) -> Iterator[Matted]:
        upcoming = deque(sorted(self.keyframes))
        held: deque[tuple[int, Matted]] = deque()
        before: _Key | None = None
        for number, matted in enumerate(stream):
            if upcoming and number == upcoming[0]:
                frame, (fgr, pha) = matted
                corrected = read_image(self.keyframes[upcoming.popleft()], "matte")
                key = _Key(number, self._look_at(frame, pha), self._floats(corrected))
                while held:
                    yield self._corrected(*held.popleft(), before, key)
                before = key
                yield frame, (fgr, corrected[..., 0])
            elif upcoming and upcoming[0] - number <= self.reach:
                held.append((number, matted))
            else:
                yield self._corrected(number, matted, before, None)

    @torch.no_grad()
    def _corrected(self, number: int, matted: Matted, *keys: _Key | None) -> Matted:
        near = [key for key in keys if key and abs(key.number - number) <= self.reach]
        if not near:
            return matted
        (frame, (fgr, pha)), device = matted, near[0].corrected.device
        seen = self._look_at(frame, pha)
        distances = [abs(key.number - number) for key in near]
        change = torch.zeros_like(seen.alpha)
        # Between two keyframes, the nearer one counts for more.
        for key, distance, other in zip(near, distances, reversed(distances), strict=True):
            carried = carry(key.seen, key.corrected, seen)
            share = torch.tensor([distance / (self.reach + 1)], device=device)
            own = (
                plain_change(carried, seen.alpha)
                if self.fusion is None
                else self.fusion(seen.frames, seen.alpha, carried, share)
            )
            fading = min(4 * (1 - share.item()), 1)  # So that the matte does not jump at the end.
            change += own * fading * other / sum(distances)
        alpha = (self._floats(pha) + resize(change, pha.shape)).clamp(0, 1)
        return frame, (fgr, to_bytes(alpha)[0][..., 0])

    def _look_at(self, frame: TimedFrame, alpha: np.ndarray) -> Appearance:
        src = self._floats(frame.pixels)
        size = src.shape[3], src.shape[2]
        base = rescale(src, self.ratio or default_ratio(size, self.network.frame_size))
        return Appearance.seen_by(self.network, base, self._floats(alpha))

    def _floats(self, picture: np.ndarray) -> Tensor:
        return to_floats([np.atleast_3d(picture)], next(self.network.parameters()).device)
