"""The lite ASPP between backbone and decoder."""

from torch import Tensor, nn

from mattekd.model.blocks.layers import bconv, binary_unit, float_unit


class ASPP(nn.Module):
    """Narrows the deepest feature, and weighs its channels by the whole image."""

    def __init__(self, inputs: int, outputs: int, binary: bool) -> None:
        super().__init__()
        unit = binary_unit if binary else float_unit
        weigh = bconv(inputs, outputs, 1) if binary else [nn.Conv2d(inputs, outputs, 1, bias=False)]
        self.aspp1 = nn.Sequential(*unit(inputs, outputs, 1))
        self.aspp2 = nn.Sequential(nn.AdaptiveAvgPool2d(1), *weigh, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return self.aspp1(x) * self.aspp2(x)
