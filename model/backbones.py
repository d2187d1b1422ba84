"""Backbones: an image (N, 3, H, W) in, features at strides 2, 4, 8 and 16 out."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from itertools import pairwise

from torch import Tensor, nn

from mattekd.model.blocks.layers import (
    BinaryConv2d,
    DilatedDepthwise,
    PReLU,
    Shift,
    Sign,
    replace_layers,
)
from mattekd.model.blocks.ops import channels_last, halve, join_wide, normalize, split_channels


class Backbone(nn.Module, ABC):
    """What the rest of the network, and distillation, need to know of a backbone."""

    channels: tuple[int, int, int, int]
    """The widths of the four features."""
    last_convs: tuple[str, str, str, str]
    """The path of the last convolution before each feature."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Return the repeated blocks, in order."""


def _faster_if_dilated(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.Conv2d) and layer.dilation == (2, 2):
        return DilatedDepthwise(layer)
    return layer


class MobileNetV3(Backbone):
    """MobileNetV3-Large with a dilated last stage."""

    channels = (16, 24, 40, 960)
    last_convs = (
        "features.1.block.1.0",
        "features.3.block.2.0",
        "features.6.block.3.0",
        "features.16.0",
    )

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models import mobilenet_v3_large  # It takes over a second.

        self.features = mobilenet_v3_large(dilated=True).features
        replace_layers(self.features, _faster_if_dilated)

    def blocks(self) -> list[nn.Module]:
        return list(self.features)

    def forward(self, image: Tensor) -> list[Tensor]:
        x, features = normalize(image), []
        for index, block in enumerate(self.features):
            x = block(x)
            if index in (1, 3, 6, 16):
                features.append(x)
        return features


class ResNet50(Backbone):
    """ResNet-50 with a dilated last stage. Published weights expect an unnormalised image."""

    channels = (64, 256, 512, 2048)
    last_convs = ("conv1", "layer1.2.conv3", "layer2.3.conv3", "layer4.2.conv3")

    def __init__(self) -> None:
        super().__init__()
        from torchvision.models import resnet50

        resnet = resnet50(replace_stride_with_dilation=[False, False, True])
        self.conv1, self.bn1, self.maxpool = resnet.conv1, resnet.bn1, resnet.maxpool
        self.layer1, self.layer2 = resnet.layer1, resnet.layer2
        self.layer3, self.layer4 = resnet.layer3, resnet.layer4

    def blocks(self) -> list[nn.Module]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def forward(self, image: Tensor) -> list[Tensor]:
        f1 = self.bn1(self.conv1(channels_last(image))).relu_()
        f2 = self.layer1(self.maxpool(f1))
        f3 = self.layer2(f2)
        return [f1, f2, f3, self.layer4(self.layer3(f3))]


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
    """BiMatting's binary backbone."""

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
