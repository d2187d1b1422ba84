"""ResNet-50 (He et al., 2016), with a dilated last stage."""

from torch import Tensor, nn

from mattekd.model.architectures.base import (
    ARCHITECTURES,
    DECODER_LAYERS,
    Architecture,
    Backbone,
    ChannelGroup,
    set_widths,
)
from mattekd.model.blocks.ops import channels_last
from mattekd.model.pretrained import IMAGENET

_INNER_WIDTHS = 3 * [64] + 4 * [128] + 6 * [256] + 3 * [512]
_BLOCKS = [f"layer{n}.{i}" for n, count in enumerate((3, 4, 6, 3), start=1) for i in range(count)]


class ResNet50(Backbone):
    """Published weights expect an unnormalised image."""

    rounds_up = True
    channels = (64, 256, 512, 2048)
    last_convs = ("conv1", "layer1.2.conv3", "layer2.3.conv3", "layer4.2.conv3")

    def __init__(self, **widths: int) -> None:
        super().__init__()
        from torchvision.models import resnet50

        resnet = resnet50(replace_stride_with_dilation=[False, False, True])
        self.conv1, self.bn1, self.maxpool = resnet.conv1, resnet.bn1, resnet.maxpool
        self.layer1, self.layer2 = resnet.layer1, resnet.layer2
        self.layer3, self.layer4 = resnet.layer3, resnet.layer4
        for index, block in enumerate(self.blocks(), start=1):
            width, layer = widths[f"block{index}"], block.get_submodule
            for name in ("conv1", "bn1", "bn2"):
                set_widths(layer(name), outputs=width)
            set_widths(layer("conv2"), width, width)
            set_widths(layer("conv3"), inputs=width)

    def blocks(self) -> list[nn.Module]:
        return [*self.layer1, *self.layer2, *self.layer3, *self.layer4]

    def channel_groups(self) -> list[ChannelGroup]:
        return [
            ChannelGroup([f"{path}.conv{n}"], [f"{path}.conv{n + 1}"])
            for path in _BLOCKS
            for n in (1, 2)
        ]

    def forward(self, image: Tensor) -> list[Tensor]:
        f1 = self.bn1(self.conv1(channels_last(image))).relu_()
        f2 = self.layer1(self.maxpool(f1))
        f3 = self.layer2(f2)
        return [f1, f2, f3, self.layer4(self.layer3(f3))]


ARCHITECTURES["resnet50"] = Architecture(
    ResNet50,
    {"decode4": 256, "decode3": 128, "decode2": 64}
    | {f"block{index}": width for index, width in enumerate(_INNER_WIDTHS, start=1)},
    published_key="backbone.conv1.weight",
    download=lambda: IMAGENET["resnet50"].fetch(),
    width_layers={f"block{n}": f"backbone.{path}.conv1" for n, path in enumerate(_BLOCKS, start=1)}
    | DECODER_LAYERS,
)
