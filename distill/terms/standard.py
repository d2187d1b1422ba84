"""Standardised features, and the distance between two sets of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

_EPSILON = 1e-5


def _mean(clips: Tensor) -> Tensor:
    """Average each channel of each clip (B, T, H, W, C), the order that they have in memory.

    Clip by clip, so that the loss does not depend on how a batch is spread over ranks. A map of
    one pixel hardly varies within a channel, so its channels are taken together.
    """
    return clips.mean((1, 2, 3, 4) if clips.shape[2:4] == (1, 1) else (1, 2, 3), keepdim=True)


def standardise(clips: Tensor) -> Tensor:
    """Give each channel of each clip (B, T, C, H, W) zero mean and unit variance."""
    values = clips.movedim(2, -1)
    centred = values - _mean(values)
    return (centred * (_mean(centred.square()) + _EPSILON).rsqrt()).movedim(-1, 2)


def standard_distance(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared difference of the standardised clips. The teacher's is constant."""
    if torch.compiler.is_compiling():
        return (standardise(student) - standardise(teacher.detach())).square().mean()
    return _StandardDistance.apply(student.movedim(2, -1), teacher.movedim(2, -1))


class _StandardDistance(torch.autograd.Function):
    """Works from the second moments, and keeps only the gradient."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor) -> Tensor:
        # Memory peaks here, so the teacher's clips are centred anew for each use.
        ours, theirs = student - _mean(student), partial(torch.sub, teacher, _mean(teacher))
        our_variance, their_variance = _mean(ours * ours), _mean(theirs().square_())
        our_spread, their_spread = our_variance + _EPSILON, their_variance + _EPSILON
        scale = (our_spread * their_spread).sqrt()
        correlation = _mean(theirs().mul_(ours)) / scale
        if ctx.needs_input_grad[0]:
            slope = (correlation + _EPSILON / our_spread) / our_spread
            ctx.save_for_backward(ours.mul_(slope).addcmul_(theirs(), -1 / scale))
        return (our_variance / our_spread + their_variance / their_spread - 2 * correlation).mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (direction,) = ctx.saved_tensors
        return direction * (gradient * (2 / direction.numel())), None
