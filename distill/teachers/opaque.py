"""Teachers that give mattes, and whose features cannot be read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.errors import MattekdError
from mattekd.model import MattingNetwork
from mattekd.model.parts import Aliases, Call, Mode, Prediction, Tappable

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

    aliases: ClassVar[Aliases] = {}
    outputs: ClassVar = MattingNetwork.outputs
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
        self._has_foreground = self.eval()._checked(src, Call(Mode.MATTING)).fgr is not None
        return self

    def tap_names(self) -> list[str]:
        return ["pha", "rgba"] if self._has_foreground else ["pha"]

    def modes_of(self, tap: str) -> frozenset[Mode]:
        return frozenset({Mode.MATTING, Mode.REFINED_MATTING})

    def run(self, src: Tensor, call: Call) -> Prediction:
        fgr, pha, rec = self._checked(src, call)
        fgr, pha = (
            resize_clips(x.to(src), *src.shape[-2:]).clamp(0, 1)
            for x in (src if fgr is None else fgr, pha)
        )
        return Prediction(list(rec), fgr, pha)

    def _checked(self, src: Tensor, call: Call) -> Mattes:
        mattes = self.matte(src.to(self.device, torch.float32), call)
        for what, clips, channels in (("alpha", mattes.pha, 1), ("foreground", mattes.fgr, 3)):
            if clips is None:
                continue
            if clips.ndim != 5 or clips.shape[:3] != (*src.shape[:2], channels):
                raise MattekdError(
                    f"For clips {tuple(src.shape)}, the {what} of {self.name} must be "
                    f"(B, T, {channels}, H, W), not {tuple(clips.shape)}."
                )
            low, high = torch.stack(clips.float().aminmax()).tolist()
            if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:  # NaN fails too.
                raise MattekdError(
                    f"The {what} of {self.name} runs from {low:.3g} to {high:.3g}, and not from "
                    f"0 to 1.{self.advice_on_range}"
                )
        return mattes


def resize_clips(clips: Tensor, height: int, width: int) -> Tensor:
    if clips.shape[-2:] == (height, width):
        return clips
    frames = F.interpolate(clips.flatten(0, 1), (height, width), mode="bilinear", antialias=True)
    return frames.unflatten(0, clips.shape[:2])
