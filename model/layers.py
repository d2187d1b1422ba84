"""Basic layers: the float unit, and the 1-bit layers of BiMatting (Qin et al., 2023)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.ops import at_least_fp32


class Shift(nn.Module):
    """Adds a learned bias to each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


class _StraightThroughSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(x.abs() <= 1)
        return x.sign()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (passes,) = ctx.saved_tensors
        return gradient * passes


class Sign(nn.Module):
    """The sign, with sign(0) = 0. Its gradient passes unchanged where |x| <= 1."""

    binary = True
    """If not, this is the clamp whose gradient the sign borrows."""

    def forward(self, x: Tensor) -> Tensor:
        return _StraightThroughSign.apply(x) if self.binary else F.hardtanh(x)


def centre(weight: Tensor) -> Tensor:
    """Subtract each output channel's mean. A binary weight's bit is the sign of the result."""
    weight = at_least_fp32(weight)
    return weight - weight.mean(dim=(1, 2, 3), keepdim=True)


class BinaryConv2d(nn.Conv2d):
    """A convolution whose weights are ±a, with one scale a for each output channel."""

    binary = True
    """If not, the weights are only centred."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, bias=bias)
        # Nothing reads it, but published checkpoints have the key.
        self.channel_threshold = nn.Parameter(torch.zeros(1, inputs, 1, 1), requires_grad=False)

    def binary_weight(self) -> Tensor:
        """Return the forward weight, whose gradient reaches the centred weight unscaled."""
        centred = centre(self.weight)
        if not self.binary:
            return centred.to(self.weight.dtype)
        scale = centred.abs().mean(dim=(1, 2, 3), keepdim=True)
        clipped = centred.clamp(-1, 1)
        binary = (scale * centred.sign()).detach() + (clipped - clipped.detach())
        return binary.to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.binary_weight(), self.bias)


def bconv(inputs: int, outputs: int, kernel: int, bias: bool = False) -> list[nn.Module]:
    """Return the layers that binarise an input and convolve it."""
    return [Shift(inputs), Sign(), BinaryConv2d(inputs, outputs, kernel, bias=bias)]


def binary_unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    """Return the binary counterpart of `float_unit`."""
    tail = [nn.BatchNorm2d(outputs), Shift(outputs), nn.PReLU(outputs)]
    return [*bconv(inputs, outputs, kernel), *tail]


def float_unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    """Return the layers convolution, BatchNorm, ReLU."""
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
