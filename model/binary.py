"""The arithmetic of 1-bit layers, written to keep and to touch as little memory as it can."""

from typing import Any

import torch
from torch import Tensor

from mattekd.model.ops import at_least_fp32, channels_last

_aten = torch.ops.aten


def _where_within_one(gradient: Tensor, x: Tensor) -> Tensor:
    bound = 1 + torch.finfo(x.dtype).eps  # The kernel leaves its bounds out, and ±1 counts.
    return _aten.hardtanh_backward(gradient, x, -bound, bound)


class SignWithCodes(torch.autograd.Function):
    """Returns the signs, and a byte for each that is all that two backward passes need.

    A code has the value's sign, and is ±2 where |x| > 1, so where no gradient passes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        signs = x.sign()
        codes = _where_within_one(signs, x).sub_(signs, alpha=2).to(torch.int8).neg_()
        ctx.mark_non_differentiable(codes)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(codes)
        return signs, codes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Tensor | None:
        if gradient is None:
            return None
        (codes,) = ctx.saved_tensors
        floats = codes.to(gradient.dtype)
        return _aten.hardtanh_backward.grad_input(gradient, floats, -2, 2, grad_input=floats)


class ConvolveSigns(torch.autograd.Function):
    """A convolution that keeps the codes of its input, and not the floats."""

    @staticmethod
    def forward(
        ctx: Any, signs: Tensor, codes: Tensor, weight: Tensor, bias: Tensor | None, stride: int
    ) -> Tensor:
        ctx.save_for_backward(codes, weight)
        ctx.stride = stride
        return torch.conv2d(signs, weight, bias, stride, weight.shape[-1] // 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, weight = ctx.saved_tensors
        for_signs, _, for_weight, for_bias, _ = ctx.needs_input_grad
        # Under autocast the convolution ran in the gradient's precision.
        by_signs, by_weight, by_bias = _aten.convolution_backward(
            *(gradient, codes.sign().to(gradient.dtype), weight.to(gradient.dtype)),
            [len(weight)] if for_bias else None,
            *([ctx.stride] * 2, [weight.shape[-1] // 2] * 2, [1, 1], False, [0, 0], 1),
            [for_signs, for_weight, for_bias],
        )
        return by_signs, None, by_weight, by_bias, None


def centre(weight: Tensor) -> Tensor:
    """Subtract each output channel's mean. A binary weight's bit is the sign of the result."""
    weight = at_least_fp32(weight)
    return weight - weight.mean(dim=(1, 2, 3), keepdim=True)


class BinariseWeight(torch.autograd.Function):
    """±a for each output channel. The gradient reaches the centred weight unscaled."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        centred = centre(weight)
        ctx.save_for_backward(centred)
        scale = centred.abs().mean(dim=(1, 2, 3), keepdim=True)
        return centred.sign().mul_(scale).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (centred,) = ctx.saved_tensors
        return centre(_where_within_one(gradient.to(centred.dtype), centred))


class PReLUOnCPU(torch.autograd.Function):
    """torch's own backward pass is scalar code there, and takes four times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return torch.prelu(x, slope)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slope = ctx.saved_tensors
        above = _aten.threshold_backward(gradient, x.to(gradient.dtype), 0)
        below = gradient - above
        by_x = above.addcmul_(below, slope.view(-1, 1, 1))
        return by_x, below.mul_(x).sum((0, 2, 3))


def join_branches(branches: list[Tensor]) -> Tensor:
    if len(branches) == 1:
        return branches[0]
    return _JoinBranches.apply(*branches) if branches[0].requires_grad else torch.cat(branches, 1)


class _JoinBranches(torch.autograd.Function):
    """Concatenates channels, and hands back dense gradients: BatchNorm is slow on slices."""

    @staticmethod
    def forward(ctx: Any, *branches: Tensor) -> Tensor:
        ctx.count = len(branches)
        return torch.cat(branches, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(channels_last, gradient.chunk(ctx.count, dim=1)))
