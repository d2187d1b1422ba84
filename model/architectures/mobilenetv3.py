"""MobileNetV3 (Howard et al., 2019), large and small, with a dilated last stage."""

import sys
from typing import Any

from torch import Tensor, nn

from mattekd.model.architectures.base import (
    ARCHITECTURES,
    DECODER_LAYERS,
    Architecture,
    Backbone,
    ChannelGroup,
    set_widths,
)
from mattekd.model.blocks.layers import DilatedDepthwise, replace_layers
from mattekd.model.blocks.ops import normalize
from mattekd.model.pretrained import IMAGENET

_LARGE = (64, 72, 72, 120, 120, 240, 200, 184, 184, 480, 672, 672, 960, 960, 960)
_SMALL = (72, 88, 96, 240, 240, 120, 144, 288, 576, 576, 576)
"""The expanded widths from block 2 on, and that of the last convolution."""


def _faster_if_dilated(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.Conv2d) and layer.dilation == (2, 2):
        return DilatedDepthwise(layer)
    return layer


def _set_expanded_width(block: Any, width: int, most_in_gate: int) -> None:
    expand, depthwise, *gates, project = block
    for layer in expand:
        set_widths(layer, outputs=width)
    for layer in depthwise:
        set_widths(layer, width, width)
    for gate in gates:
        squeezed = min(gate.fc1.out_channels, most_in_gate)
        set_widths(gate.fc1, width, squeezed)
        set_widths(gate.fc2, squeezed, width)
    set_widths(project[0], inputs=width)


class MobileNetV3(Backbone):
    rounds_up = True
    last_convs = (
        "features.1.block.1.0",
        "features.3.block.2.0",
        "features.6.block.3.0",
        "features.16.0",
    )
    _CLASSIFIER, _TAPPED = "mobilenet_v3_large", (1, 3, 6, 16)

    def __init__(self, gates: int = sys.maxsize, **widths: int) -> None:
        super().__init__()
        from torchvision.models import get_model  # It takes over a second.

        self.features = get_model(self._CLASSIFIER, dilated=True).features
        last = len(self.features) - 1
        for index in range(2, last):
            if width := widths[f"block{index}"]:
                _set_expanded_width(self.features[index].block, width, gates)
            else:
                self.features[index] = nn.Identity()
        for layer in self.features[last]:
            set_widths(layer, outputs=widths[f"block{last}"])
        replace_layers(self.features, _faster_if_dilated)
        skips = (self.features[index].out_channels for index in self._TAPPED[:3])
        self.channels = (*skips, widths[f"block{last}"])

    def blocks(self) -> list[nn.Module]:
        return list(self.features)

    def channel_groups(self) -> list[ChannelGroup]:
        groups = []
        for index in range(2, len(self.features) - 1):
            if isinstance(self.features[index], nn.Identity):
                continue
            block = f"features.{index}.block"
            group = ChannelGroup([f"{block}.0.0", f"{block}.1.0"], [f"{block}.2.0"])
            if len(self.features[index].block) == 4:  # It has a gate.
                writers = [*group.writers, f"{block}.2.fc2"]
                group = ChannelGroup(writers, [f"{block}.3.0", f"{block}.2.fc1"])
            groups.append(group)
        return groups

    def forward(self, image: Tensor) -> list[Tensor]:
        x, features = normalize(image), []
        for index, block in enumerate(self.features):
            x = block(x)
            if index in self._TAPPED:
                features.append(x)
        return features


class MobileNetV3Small(MobileNetV3):
    last_convs = ("features.0.0", "features.1.block.2.0", "features.3.block.2.0", "features.12.0")
    _CLASSIFIER, _TAPPED = "mobilenet_v3_small", (0, 1, 3, 12)


ARCHITECTURES["mobilenetv3"] = Architecture(
    MobileNetV3,
    {f"block{index}": width for index, width in enumerate(_LARGE, start=2)},
    published_key="backbone.features.0.0.weight",
    download=lambda: IMAGENET["mobilenetv3"].fetch(),
    width_layers={f"block{n}": f"backbone.features.{n}.block.0.0" for n in range(2, 16)}
    | {"block16": "backbone.features.16.0", **DECODER_LAYERS},
    droppable=[f"block{index}" for index in (5, 8, 9, 10, 12, 14, 15)],
    has_gates=True,
)
ARCHITECTURES["mobilenetv3_small"] = Architecture(
    MobileNetV3Small,
    {f"block{index}": width for index, width in enumerate(_SMALL, start=2)},
    download=lambda: IMAGENET["mobilenetv3_small"].fetch(),
    droppable=[f"block{index}" for index in (5, 6, 8, 10, 11)],
    has_gates=True,
)
