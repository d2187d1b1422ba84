"""The arithmetic of 1-bit layers, written to keep and to touch as little memory as it can."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.model.blocks.ops import at_least_fp32

_aten = torch.ops.aten


def _where_within_one(values: Tensor, x: Tensor, out: Tensor) -> Tensor:
    bound = 1 + torch.finfo(x.dtype).eps  # The kernel leaves its bounds out, and ±1 counts.
    return _aten.hardtanh_backward.grad_input(values, x, -bound, bound, grad_input=out)


class SignWithCodes(torch.autograd.Function):
    """Returns the signs, and a byte for each that is all that two backward passes need.

    A code has the value's sign, and is ±2 where |x| > 1, so where no gradient passes. With
    `scratch`, the input is overwritten and then freed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scratch: bool) -> tuple[Tensor, Tensor]:
        signs = x.sign()
        inside = _where_within_one(signs, x, x.detach() if scratch else torch.empty_like(x))
        codes = inside.sub_(signs, alpha=2).to(torch.int8).neg_()
        if scratch:  # Its callers would hold it until the layers after this one have run.
            x.data = x.new_empty(0)
        ctx.mark_non_differentiable(codes)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(codes)
        return signs, codes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        (codes,) = ctx.saved_tensors
        floats = codes.to(gradient.dtype)
        return _aten.hardtanh_backward.grad_input(gradient, floats, -2, 2, grad_input=floats), None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    # `F.conv2d` and tuples, since DeepSpeed's flops_profiler counts nothing else.
    strides, padding, dilation = (tuple(each) for each in _geometry(weight, stride))
    return F.conv2d(x, weight, bias, strides, padding, dilation)


def _geometry(weight: Tensor, stride: int) -> tuple[list[int], list[int], list[int]]:
    """Return the stride, the padding and the dilation."""
    side = weight.shape[-1]
    # Dilating a 1x1 changes nothing, but steers torch away from a slow path on one CPU thread.
    return [stride] * 2, [side // 2] * 2, [2 if side == 1 and weight.is_cpu else 1] * 2


class ConvolveSigns(torch.autograd.Function):
    """A convolution that keeps the codes of its input, and not the floats."""

    @staticmethod
    def forward(
        ctx: Any, signs: Tensor, codes: Tensor, weight: Tensor, bias: Tensor | None, stride: int
    ) -> Tensor:
        ctx.save_for_backward(codes, weight)
        ctx.stride = stride
        return convolve(signs, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, weight = ctx.saved_tensors
        for_signs, _, for_weight, for_bias, _ = ctx.needs_input_grad
        weight = weight.to(gradient.dtype)  # Under autocast the convolution ran in 16 bits.
        signs = codes.sign().to(gradient.dtype)
        by_signs, by_weight, by_bias = _aten.convolution_backward(
            *(gradient, signs, weight, [len(weight)] if for_bias else None),
            *(*_geometry(weight, ctx.stride), False, [0, 0], 1),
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
        size = centred.abs()
        scale = size.mean(dim=(1, 2, 3), keepdim=True)
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(size.le_(1).to(torch.int8))
        return centred.sign().mul_(scale).to(weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return centre(gradient * ctx.saved_tensors[0])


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


class ReLUWithMask(torch.autograd.Function):
    """Works in place, and keeps a byte for each value and not the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.relu_())
        ctx.save_for_backward(x.bool())
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0].view(torch.int8).to(gradient.dtype).mul_(gradient)
