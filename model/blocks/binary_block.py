"""BiMatting's residual block (Qin et al., 2023), which follows ReActNet's (Liu et al., 2020)."""

from torch import Tensor, nn

from mattekd.model.blocks.layers import BinaryConv2d, PReLU, Shift, Sign
from mattekd.model.blocks.ops import halve, join_wide, split_channels

QUIET_GAIN = 0.15
"""An untrained binary branch is noise, which at a gain of 1 drowns what the shortcuts carry."""


def _activation(channels: int) -> tuple[Shift, PReLU, Shift]:
    return Shift(channels, inplace=True), PReLU(channels), Shift(channels, inplace=True)


class BinaryBlock(nn.Module):
    """A binary 3x3 and binary 1x1 branches, each with a shortcut. Names are the published keys."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, gain: float = 1) -> None:
        """`gain` is the spread that each binary branch starts with."""
        super().__init__()
        self.strided, self.narrows = stride > 1, outputs < inputs
        self.sign = Sign(overwrites=True)
        self.move11 = Shift(inputs)
        self.binary_3x3 = BinaryConv2d(inputs, inputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.move12, self.prelu1, self.move13 = _activation(inputs)
        self.move21 = Shift(inputs)
        width = min(inputs, outputs)
        self.branches = (
            [("binary_pw", "bn2")]
            if inputs == outputs
            else [(f"binary_pw_down{k}", f"bn2_{k}") for k in range(1, outputs // width + 1)]
        )
        for conv, bn in self.branches:
            self.add_module(conv, BinaryConv2d(inputs, width, 1))
            self.add_module(bn, nn.BatchNorm2d(width))
        self.move22, self.prelu2, self.move23 = _activation(outputs)
        for layer in self.children():
            if isinstance(layer, nn.BatchNorm2d):
                nn.init.constant_(layer.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        u = self.bn1(self.binary_3x3(self.sign(self.move11(x))))
        u += halve(x) if self.strided else x
        u = self.move13(self.prelu1(self.move12(u)))
        v = self.sign(self.move21(u))
        if self.narrows:
            first, second = split_channels(u)
            u = first.lerp(second, 0.5)
        branches = [getattr(self, bn)(getattr(self, conv)(v)).add_(u) for conv, bn in self.branches]
        joined = join_wide(branches)
        return self.move23(self.prelu2(self.move22(joined)))
