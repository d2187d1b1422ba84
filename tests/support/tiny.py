"""A plugin with two tiny networks, for tests of plumbing. The decoders are the real ones."""

from dataclasses import replace
from itertools import pairwise

from torch import nn

from mattekd.model import Backbone, register_architecture
from mattekd.model.architectures.base import ARCHITECTURES, DECODER_WIDTHS


@register_architecture("tiny", widths=dict.fromkeys(DECODER_WIDTHS, 8))
class Tiny(Backbone):
    channels = (4, 8, 8, 16)
    last_convs = tuple(f"stages.{index}.0" for index in range(4))
    rounds_up = True

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
            )
            for inputs, outputs in pairwise((3, *self.channels))
        )

    def blocks(self):
        return list(self.stages)

    def forward(self, x):
        return [x := stage(x) for stage in self.stages]


ARCHITECTURES["tiny_binary"] = replace(ARCHITECTURES["tiny"], binary=True)
