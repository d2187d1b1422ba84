"""What a backbone is, and how it becomes a variant of the network."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mattekd.errors import BadValueError, suggestion
from mattekd.model.blocks.aspp import ASPP
from mattekd.model.blocks.decoder import Decoder
from mattekd.model.pretrained import load_backbone
from mattekd.registry import Registry

DECODER_WIDTHS = {
    "decode4": 128,
    "decode3": 80,
    "decode2": 40,
    "decode1": 32,
    "decode0": 16,
    "hidden": 16,
    "refiner": 16,
}
DECODER_LAYERS = {f"decode{n}": f"decoder.decode{n}.conv.0" for n in range(4)} | {
    "decode4": "aspp.aspp1.0",
    "hidden": "decoder.decode0.conv.3",
    "refiner": "refiner.conv.0",
}
SQUEEZE_WIDTHS = {"squeeze3": 24, "squeeze2": 24, "squeeze1": 16}
"""The widths that only the lean decoder has."""
_RECURRENT = ("decode4", "decode3", "decode2", "decode1")
_WIDEST = 4096


class ChannelGroup(NamedTuple):
    """Channels that are kept or removed together, by the paths of the convolutions around them."""

    writers: list[str]
    readers: list[str]
    """The channels are chosen for the first of these."""


class Backbone(nn.Module):
    """Takes RGB in [0, 1], (N, 3, H, W), and returns a list of maps at strides 2, 4, 8 and 16."""

    channels: tuple[int, ...] = ()
    """The widths of the four features. If they are not declared, `measure` finds them."""
    last_convs: tuple[str, ...] = ()
    """The path of the last convolution before each feature, if distillation is to pair those."""
    rounds_up = False
    """Whether an odd side is always halved upwards. If not, the features are resized to that."""

    def blocks(self) -> list[nn.Module]:
        """Return the modules that activation checkpointing runs again, in order."""
        return [self]

    def channel_groups(self) -> list[ChannelGroup]:
        """Return the inner channels that have a width, for pruning."""
        return []

    def load_pretrained(self, variant: str, file: str | PathLike[str] | None) -> None:
        """Load a classifier's weights: those of the file or, with none, the published ones."""
        load_backbone(self, variant, file)

    @torch.no_grad()
    def measure(self) -> None:
        features = self.eval()(torch.zeros(1, 3, 64, 64))
        self.train()
        shapes = [
            tuple(x.shape) for x in ([features] if isinstance(features, Tensor) else features)
        ]
        if [shape[2:] for shape in shapes] != [(side, side) for side in (32, 16, 8, 4)]:
            raise BadValueError(
                "A backbone must return four feature maps, at strides 2, 4, 8 and 16. "
                f"For one frame of 64×64, {type(self).__name__} returns {shapes}."
            )
        self.channels = tuple(shape[1] for shape in shapes)


@dataclass(frozen=True)
class Architecture:
    backbone: Callable[..., Any]
    """Takes the widths of its own layers as keywords."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The backbone's default widths, and those of the decoder that are not `decoder_widths`."""
    published_key: str | None = None
    """Tells the variant of a published file, which has no description."""
    download: Callable[[], object] | None = None
    """Fetches the backbone's ImageNet weights, if a hub has them."""
    binary: bool = False
    bits: tuple[int, int] | None = None
    """Of the weights and the activations, in a twin of `bimobilenet` that is not all binary."""
    lean: bool = False
    """Whether the decoder ends at stride 2, so that the refiner always runs. See `Decoder`."""
    head: Callable[[Sequence[int], Mapping[str, int]], tuple[nn.Module, nn.Module]] | None = None
    """Makes an ASPP and a decoder of its own, from the features' widths and the layers'."""
    decoder_widths: Mapping[str, int] = field(default_factory=DECODER_WIDTHS.copy)
    is_whole: bool = False
    """Whether `backbone` makes a user's whole network, which has no decoder of ours."""
    width_layers: Mapping[str, str] = field(default_factory=dict)
    """By width, the convolution that has it as outputs, if files pruned elsewhere can be read."""
    droppable: Sequence[str] = ()
    """The blocks that a width of 0 leaves out."""
    has_gates: bool = False
    """Whether the width `gates`, which has no default, limits its squeeze-and-excitation gates."""

    def all_widths(self, chosen: Mapping[str, int]) -> dict[str, int]:
        """Check the chosen widths, and add the defaults of the other layers."""
        defaults = {**self.decoder_widths, **self.widths}
        known = [*defaults, *["gates"] * self.has_gates]
        for layer, width in chosen.items():
            if layer not in known:
                raise BadValueError(
                    f"The layers that have a width are {', '.join(known)}, not '{layer}'."
                    + suggestion(layer, known)
                )
            least = int(layer not in self.droppable)
            if type(width) is not int or not least <= width <= _WIDEST:
                raise BadValueError(
                    f"The width of {layer} must be {least} to {_WIDEST}, not {width!r}."
                )
            if layer in _RECURRENT and width % 2:
                raise BadValueError(
                    f"The width of {layer} must be even, not {width}: half of it is recurrent."
                )
        return {**defaults, **chosen}

    def build_backbone(self, widths: Mapping[str, int]) -> Backbone:
        backbone = self.backbone(**backbone_widths(widths))
        if not backbone.channels:
            backbone.measure()
        return backbone

    def build_head(
        self, features: Sequence[int], widths: Mapping[str, int]
    ) -> tuple[nn.Module, nn.Module]:
        """Return the ASPP and the decoder, for features of these widths."""
        if self.head is not None:
            return self.head(features, widths)
        aspp = ASPP(features[3], widths["decode4"], self.binary)
        return aspp, Decoder(features[:3], widths, self.binary, self.lean)


def backbone_widths(widths: Mapping[str, int]) -> dict[str, int]:
    return {k: v for k, v in widths.items() if k not in DECODER_WIDTHS | SQUEEZE_WIDTHS}


ARCHITECTURES = Registry[Architecture]("variant")
LEAN_SUFFIX = "_lean"
B = TypeVar("B", bound=type[Backbone])


def register_architecture(name: str, widths: Mapping[str, int] | None = None) -> Callable[[B], B]:
    """Make a subclass of `Backbone`, under the recurrent decoder, a variant of the network.

    Args:
        name: The variant's name, which its weights files will hold.
        widths: Defaults that --widths can change. The decoder takes those with the names of its
            layers, and the class takes the others as keywords.
    """

    def register(backbone: B) -> B:
        if not (isinstance(backbone, type) and issubclass(backbone, Backbone)):
            raise BadValueError(f"The architecture '{name}' must be a subclass of Backbone.")
        ARCHITECTURES[name] = Architecture(backbone, dict(widths or {}))
        return backbone

    return register


def set_widths(layer: nn.Module, inputs: int | None = None, outputs: int | None = None) -> None:
    """Give one of torchvision's convolutions or BatchNorms other widths, and fresh weights."""
    if isinstance(layer, nn.BatchNorm2d) and outputs not in (None, layer.num_features):
        nn.BatchNorm2d.__init__(layer, outputs, layer.eps, layer.momentum)
    elif isinstance(layer, nn.Conv2d):
        inputs, outputs = inputs or layer.in_channels, outputs or layer.out_channels
        if (inputs, outputs) != (layer.in_channels, layer.out_channels):
            kept = ("kernel_size", "stride", "padding", "dilation")
            geometry = {name: getattr(layer, name) for name in kept}
            groups, bias = 1 if layer.groups == 1 else inputs, layer.bias is not None
            nn.Conv2d.__init__(layer, inputs, outputs, **geometry, groups=groups, bias=bias)
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
