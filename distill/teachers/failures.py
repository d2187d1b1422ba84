"""The clips of a batch on which a teacher has failed, found with no wait for the device."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

FAILED = "gave a NaN, an overflow or a matte far outside 0 to 1"


class Failures(dict[str, Tensor]):
    """By teacher, whether it has failed on each clip of one batch."""

    def screen(self, teacher: str, outputs: Sequence[Tensor]) -> None:
        """Note the clips that have a NaN or an overflow, and zero all their outputs in place."""
        failed = not_finite(outputs := _by_clip(outputs))
        if failed.is_cpu and not failed.any():  # Here looking costs no wait, and saves the masks.
            return
        for output in outputs:
            output.masked_fill_(_for_each_clip(failed, output), 0)
        self[teacher] = failed | self[teacher] if teacher in self else failed

    def of_any_teacher(self) -> Tensor | None:
        return reduce(torch.logical_or, self.values()) if self else None


def not_finite(outputs: Sequence[Tensor]) -> Tensor:
    """Return, for each clip, whether any value or its square is not finite in fp32."""
    outputs = _by_clip(outputs)
    norms = [vector_norm(x, dim=[*range(1, x.ndim)], dtype=torch.float32) for x in outputs]
    return ~torch.stack(norms).isfinite().all(0)


def without_gradient(clips: Any, failed: Tensor | None) -> Any:
    """Return the same values, through which nothing is learned from the clips that failed."""
    if failed is None or clips is None:
        return clips
    return torch.where(_for_each_clip(failed, clips), clips.detach(), clips)


def _by_clip(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The first has a row for each clip. A state of a user's network may not, as nn.GRU's."""
    floats = (x for x in outputs if x.is_floating_point())
    return [x for x in floats if x.ndim > 1 and len(x) == len(outputs[0])]


def _for_each_clip(flags: Tensor, clips: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (clips.ndim - 1))
