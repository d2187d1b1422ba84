"""Basic layers: the float unit, and the 1-bit layers of BiMatting (Qin et al., 2023)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.blocks.binary import (
    BinariseWeight,
    ConvolveSigns,
    PReLUOnCPU,
    ReLUWithMask,
    SignWithCodes,
    centre,
    convolve,
)
from mattekd.model.blocks.ops import crop

M = TypeVar("M", bound=nn.Module)


def _learns(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _by_hand(x: Tensor) -> bool:
    """Whether to use the backward passes of binary.py. A compiler does better with plain ones."""
    return _learns(x) and not torch.compiler.is_compiling()


def _straight_through(value: Tensor, x: Tensor) -> Tensor:
    return value.detach() + (x - x.detach()) * (x.abs() <= 1)


class Shift(nn.Module):
    """Adds a learned bias to each channel."""

    def __init__(self, channels: int, inplace: bool = False) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return x.add_(self.bias) if self.inplace else x + self.bias


class Sign(nn.Module):
    """The sign, with sign(0) = 0. Its gradient passes unchanged where |x| <= 1."""

    binary = True
    """If not, this is the clamp whose gradient the sign borrows."""

    def __init__(self, overwrites: bool = False) -> None:
        """With `overwrites`, it may use its input as scratch space."""
        super().__init__()
        self._overwrites = overwrites

    def forward(self, x: Tensor) -> Tensor:
        if not self.binary:
            return F.hardtanh(x)
        if not _by_hand(x):
            return _straight_through(x.sign(), x) if _learns(x) else x.sign()
        signs, codes = SignWithCodes.apply(x, self._overwrites)
        # On the tensor, so that both stay ordinary modules, which hooks and ZeRO 3 can wrap.
        signs.sign_codes = codes
        return signs


class LastReLU(nn.Module):
    """A ReLU whose result no later layer keeps, so that a mask is the cheaper thing to keep."""

    def forward(self, x: Tensor) -> Tensor:
        if _by_hand(x):
            return ReLUWithMask.apply(x)
        return x * (x > 0) if _learns(x) else x.relu_()


class PReLU(nn.PReLU):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and _by_hand(x):
            return PReLUOnCPU.apply(x, self.weight)
        return super().forward(x)


class FloatConv2d(nn.Conv2d):
    """A dense convolution that keeps the size, and takes `convolve`'s path when it learns."""

    def __init__(self, inputs: int, outputs: int, kernel: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, 1) if _by_hand(x) else super().forward(x)


class DilatedDepthwise(nn.Conv2d):
    """A depthwise convolution of dilation 2, for which oneDNN has no fast backward pass."""

    def __init__(self, source: nn.Conv2d) -> None:
        channels, _, side, _ = source.weight.shape
        super().__init__(channels, channels, side, 1, side - 1, 2, channels, False, device="meta")
        self.weight = source.weight

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and _by_hand(x)):
            return super().forward(x)
        # The same as a plain one on each of the four grids of every other pixel.
        frames, channels, height, width = x.shape
        rows, columns = -(-height // 2), -(-width // 2)
        cells = F.pad(x, (0, width % 2, 0, height % 2)).movedim(1, -1)
        grids = cells.reshape(frames, rows, 2, columns, 2, channels).permute(0, 2, 4, 1, 3, 5)
        grids = grids.reshape(-1, rows, columns, channels).movedim(-1, 1)
        grids = F.conv2d(grids, self.weight, padding=self.kernel_size[0] // 2, groups=channels)
        cells = grids.movedim(1, -1).unflatten(0, (frames, 2, 2)).permute(0, 3, 1, 4, 2, 5)
        whole = cells.reshape(frames, 2 * rows, 2 * columns, channels).movedim(-1, 1)
        return crop(whole, (height, width))


class BinaryConv2d(nn.Conv2d):
    """A convolution whose weights are ±a, with one scale a for each output channel."""

    binary = centred = True
    """A twin's weights are only centred. Those that --quantize rounds are not even that."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, bias=bias)
        # Nothing reads it, but published checkpoints have the key.
        self.channel_threshold = nn.Parameter(torch.zeros(1, inputs, 1, 1), requires_grad=False)
        self.kept_weight: list[Tensor] | None = None

    def binary_weight(self) -> Tensor:
        """Return the weight that the convolution uses."""
        if self.binary and not torch.compiler.is_compiling():
            return BinariseWeight.apply(self.weight)
        weight = centre(self.weight) if self.centred else self.weight
        if self.binary:
            scale = weight.abs().mean(dim=(1, 2, 3), keepdim=True)
            weight = _straight_through(scale * weight.sign(), weight)
        return weight.to(self.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        kept = [] if self.kept_weight is None else self.kept_weight
        if not kept:  # Not earlier: under ZeRO 3 the weight is whole only within this call.
            kept.append(self.binary_weight())
        codes = getattr(x, "sign_codes", None)
        if codes is None:
            return convolve(x, kept[0], self.bias, self.stride[0])
        return ConvolveSigns.apply(x, codes, kept[0], self.bias, self.stride[0])


@contextmanager
def binarising_once(module: nn.Module) -> Iterator[None]:
    """Let a module's binary convolutions keep their weights from call to call within the block."""
    convolutions = [each for each in module.modules() if isinstance(each, BinaryConv2d)]
    for convolution in convolutions:
        convolution.kept_weight = []
    try:
        yield
    finally:
        for convolution in convolutions:
            convolution.kept_weight = None


def replace_layers(network: nn.Module, replacement: Callable[[nn.Module], nn.Module]) -> None:
    """Put what `replacement` returns in the place of each layer, at any depth."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            setattr(parent, name, replacement(child))


@torch.no_grad()
def bake_binary_weights(network: M) -> M:
    """Replace each binary convolution by a plain one with the same effect, for export."""

    def baked(layer: nn.Module) -> nn.Module:
        if not (isinstance(layer, BinaryConv2d) and layer.centred):
            return layer
        outputs, inputs, kernel, _ = layer.weight.shape
        plain = nn.Conv2d(inputs, outputs, kernel, layer.stride[0], kernel // 2, bias=False)
        plain.weight, plain.bias = nn.Parameter(layer.binary_weight(), False), layer.bias
        return plain

    replace_layers(network, baked)
    return network


def bconv(inputs: int, outputs: int, kernel: int, bias: bool = False) -> list[nn.Module]:
    """Return the layers that binarise an input and convolve it."""
    return [Shift(inputs), Sign(overwrites=True), BinaryConv2d(inputs, outputs, kernel, bias=bias)]


def binary_unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    """Return the binary counterpart of `float_unit`."""
    tail = [nn.BatchNorm2d(outputs), Shift(outputs, inplace=True), PReLU(outputs)]
    return [*bconv(inputs, outputs, kernel), *tail]


def float_unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    """Return the layers convolution, BatchNorm, ReLU."""
    conv = FloatConv2d(inputs, outputs, kernel, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
