"""Teachers that give mattes, and that run outside an engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.errors import MattekdError
from mattekd.model.parts import PREDICTED, Aliases, Call, Mode, Prediction, Tappable

_OVERSHOOT = 0.5
"""An alpha that is further outside [0, 1] is on another scale."""


class Mattes(NamedTuple):
    """A foreground, if the teacher predicts one, and an alpha. Both are clips of any size."""

    fgr: Tensor | None
    pha: Tensor
    rec: Sequence[Tensor] = ()
    """The states to go on from, if the teacher hands any back."""


class OpaqueTeacher(Tappable, ABC):
    """Runs as its maker left it: outside DeepSpeed, which would change its precision."""

    aliases: ClassVar[Aliases] = PREDICTED
    advice_on_range: ClassVar[str] = ""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__()
        self.name, self.device, self._has_foreground = name, device, False

    @abstractmethod
    def matte(self, src: Tensor, call: Call) -> Mattes:
        """Take fp32 clips. The call has the student's downsample ratio, and any earlier states."""

    @torch.no_grad()
    def try_out(self) -> Self:
        """Learn whether it has a foreground, and find before the first step what does not fit."""
        src = torch.rand(1, 2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
        mattes = self.eval()._checked(src, Call(Mode.MATTING))
        for what, clips in (("alpha", mattes.pha), ("foreground", mattes.fgr)):
            if clips is not None and not _in_range(clips).all():
                raise MattekdError(
                    f"The {what} of {self.name} runs from {clips.min():.3g} to {clips.max():.3g}, "
                    f"and not from 0 to 1.{self.advice_on_range}"
                )
        self._has_foreground = mattes.fgr is not None
        return self

    def tap_names(self, layers: list[str]) -> list[str]:
        return ["pha", *["rgba"] * self._has_foreground, *layers]

    def run(self, src: Tensor, call: Call) -> Prediction:
        """A clip whose matte is out of range is all NaN."""

        def fitted(clips: Tensor) -> Tensor:
            clips = clips.to(src)
            resized = resize_clips(clips, *src.shape[-2:]).clamp(0, 1)
            return resized.where(_in_range(clips), torch.nan)

        fgr, pha, rec = self._checked(src, call)
        states = [state.to(src.device) for state in rec]
        return self.prediction(Prediction(states, fitted(src if fgr is None else fgr), fitted(pha)))

    def _checked(self, src: Tensor, call: Call) -> Mattes:
        mattes = self.matte(src.to(self.device, torch.float32), call)
        for what, clips, channels in (("alpha", mattes.pha, 1), ("foreground", mattes.fgr, 3)):
            if clips is not None and clips.shape[:-2] != (*src.shape[:2], channels):
                raise MattekdError(
                    f"For clips {tuple(src.shape)}, the {what} of {self.name} must be "
                    f"(B, T, {channels}, H, W), not {tuple(clips.shape)}."
                )
        return mattes


def _in_range(clips: Tensor) -> Tensor:
    return (clips - 0.5).abs().amax((1, 2, 3, 4), keepdim=True) <= 0.5 + _OVERSHOOT  # Not NaN.


def resize_clips(clips: Tensor, height: int, width: int) -> Tensor:
    if clips.shape[-2:] == (height, width):
        return clips
    frames = F.interpolate(clips.flatten(0, 1), (height, width), mode="bilinear", antialias=True)
    return frames.unflatten(0, clips.shape[:2])
