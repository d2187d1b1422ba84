"""A small binary network that learns quickly from random weights. See docs/results.md."""

from collections import OrderedDict
from itertools import accumulate, pairwise

from torch import Tensor, nn

from mattekd.model.architectures.base import ARCHITECTURES, Architecture, Backbone
from mattekd.model.blocks.binary_block import QUIET_GAIN, BinaryBlock
from mattekd.model.blocks.layers import PReLU
from mattekd.model.blocks.ops import normalize
from mattekd.model.blocks.residual_decoder import residual_head

_DEPTHS = (2, 3, 4)
"""The blocks at strides 4, 8 and 16."""


class SmallBiMobileNet(Backbone):
    rounds_up = True
    channels = (16, 32, 64, 128)
    TAPPED = tuple(accumulate(_DEPTHS, initial=0))

    def __init__(self) -> None:
        super().__init__()
        stem: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(3, 16, 3, stride=2, padding=1, bias=False),
            bn1=nn.BatchNorm2d(16),
            prelu1=PReLU(16),
        )
        self.feature = nn.ModuleList([nn.Sequential(stem)])
        for (inputs, outputs), depth in zip(pairwise(self.channels), _DEPTHS, strict=True):
            self.feature.append(BinaryBlock(inputs, outputs, 2, QUIET_GAIN))
            self.feature.extend(
                BinaryBlock(outputs, outputs, 1, QUIET_GAIN) for _ in range(1, depth)
            )

    def blocks(self) -> list[nn.Module]:
        return list(self.feature)

    def forward(self, image: Tensor) -> list[Tensor]:
        x, features = normalize(image), []
        for index, block in enumerate(self.feature):
            x = block(x)
            if index in self.TAPPED:
                features.append(x)
        return features


ARCHITECTURES["bimobilenet_small"] = Architecture(
    SmallBiMobileNet,
    decoder_widths={
        **{"decode4": 128, "decode3": 64, "decode2": 32, "decode1": 16},
        **{"hidden": 16, "refiner": 16},
    },
    head=residual_head,
    binary=True,
    lean=True,
)
