"""BiMatting's binary backbone (Qin et al., 2023)."""

from collections import OrderedDict
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn

from mattekd.model.architectures.base import ARCHITECTURES, Architecture, Backbone
from mattekd.model.blocks.binary_block import BinaryBlock
from mattekd.model.blocks.ops import halve, normalize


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
            self.feature.append(BinaryBlock(inputs, outputs, 2 if index in self.STRIDED else 1))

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
