"""The layer-wise loss, after FitNets (Romero et al., 2015), on standardised features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.distill.hooks import Outputs, as_clips
from mattekd.distill.pairs import Pair
from mattekd.errors import MattekdError
from mattekd.model.ops import at_least_fp32
from mattekd.model.parts import Mode


def standardise(clips: Tensor) -> Tensor:
    """Give each channel of each clip (B, T, C, H, W) zero mean and unit variance.

    Clip by clip, so that the loss does not depend on how a batch is spread over ranks. A map of
    one pixel hardly varies within a channel, so its channels are standardised together.
    """
    clips = at_least_fp32(clips)
    if clips.shape[-2:] == (1, 1):
        return F.layer_norm(clips, clips.shape[1:])
    by_frame = clips.transpose(0, 1)
    standard = F.batch_norm(by_frame.flatten(1, 2), None, None, training=True)
    return standard.view_as(by_frame).transpose(0, 1)


class LayerLoss(nn.Module):
    """Holds the adapters, and gives each pair a loss: 0 if equal, about 2 if unrelated."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        super().__init__()
        if not pairs:
            raise MattekdError("No convolution of the student pairs with one of the teacher.")
        self.pairs = list(pairs)
        self.adapters = nn.ModuleDict()
        for pair in self.pairs:
            if pair.adapted:
                adapter = nn.Conv2d(pair.student_channels, pair.teacher_channels, 1, bias=False)
                self.adapters[_adapter_name(pair)] = adapter

    def pairs_in(self, mode: Mode) -> list[Pair]:
        return [pair for pair in self.pairs if pair.belongs_to(mode)]

    def adapter(self, pair: Pair) -> nn.Module:
        return self.adapters[_adapter_name(pair)] if pair.adapted else nn.Identity()

    def forward(
        self, student: Outputs, teacher: Outputs, mode: Mode, clips: int
    ) -> dict[str, Tensor]:
        """Return the loss of each of this mode's pairs, by the student's path."""
        losses = {}
        for pair in self.pairs_in(mode):
            ours = as_clips(student[pair.student], clips)
            theirs = as_clips(teacher[pair.teacher], clips)
            if not ours or not theirs:
                side = "teacher" if ours else "student"
                raise MattekdError(
                    f"The {side}'s side of {pair} did not run in a {mode.value} pass."
                )
            errors = [self._error(pair, s, t) for s, t in zip(ours, theirs, strict=True)]
            losses[pair.student] = torch.stack(errors).mean()
        return losses

    def _error(self, pair: Pair, student: Tensor, teacher: Tensor) -> Tensor:
        student = self.adapter(pair)(student.flatten(0, 1)).unflatten(0, student.shape[:2])
        if student.shape != teacher.shape:
            raise MattekdError(
                f"The outputs of {pair} differ in shape: "
                f"{tuple(student.shape)} and {tuple(teacher.shape)}."
            )
        return F.mse_loss(standardise(student), standardise(teacher))


def _adapter_name(pair: Pair) -> str:
    return f"{pair.student}:{pair.teacher}".replace(".", "/")  # A module's name has no dots.
