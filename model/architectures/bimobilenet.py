"""BiMatting's binary backbone (Qin et al., 2023)."""

from collections import OrderedDict
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn

from mattekd.model.architectures.base import ARCHITECTURES, Architecture, Backbone
from mattekd.model.blocks.layers import BinaryConv2d, PReLU, Shift, Sign
from mattekd.model.blocks.ops import halve, join_wide, normalize, split_channels


def _activation(channels: int) -> tuple[Shift, PReLU, Shift]:
    return Shift(channels, inplace=True), PReLU(channels), Shift(channels, inplace=True)


class _BinaryBlock(nn.Module):
    """A binary 3x3 and binary 1x1 branches, each with a shortcut. Names are the published keys."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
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


class BiMobileNet(Backbone):
    rounds_up = True
    channels = (16, 32, 64, 1024)
    last_convs = (
        "feature.0.conv1",
        "feature.3.binary_pw_down1",
        "feature.9.binary_pw_down1",
        "feature.17.binary_pw_down4",
    )
    _WIDTHS = (16, 32, 64, 32, 64, 128, 64, 64, 128, 64, 128, 256, 128, 128, 256, 128, 256, 1024)
    STRIDED = (2, 5, 11)
    TAPPED = (0, 3, 9, 17)

    def __init__(self) -> None:
        super().__init__()
        stem: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False), bn1=nn.BatchNorm2d(16)
        )
        self.feature = nn.ModuleList([nn.Sequential(stem)])
        for index, (inputs, outputs) in enumerate(pairwise(self._WIDTHS), start=1):
            self.feature.append(_BinaryBlock(inputs, outputs, 2 if index in self.STRIDED else 1))

    def blocks(self) -> list[nn.Module]:
        return list(self.feature)

    def forward(self, image: Tensor) -> list[Tensor]:
        x, features = normalize(image), []
        # A long shortcut goes round each strided block and the one after it.
        shortcuts: dict[int, Tensor] = {}
        for index, block in enumerate(self.feature):
            if index in self.STRIDED:
                shortcuts[index + 1] = halve(x)
            x = block(x)
            if index in shortcuts:
                x = x + shortcuts.pop(index)
            if index in self.TAPPED:
                features.append(x)
        return features


_BINARY = Architecture(BiMobileNet, published_key="backbone.feature.0.conv1.weight", binary=True)
ARCHITECTURES["bimobilenet"] = _BINARY
ARCHITECTURES["bimobilenet_float"] = replace(_BINARY, bits=(32, 32))
ARCHITECTURES["bimobilenet_float_weights"] = replace(_BINARY, bits=(32, 1))
