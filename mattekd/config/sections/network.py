from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mattekd.config.sections import Section
from mattekd.config.values import Several, Share, UserPath, Whole

_Weights = Literal["w1", "w1.58", "w2", "w4", "w8"]
_Scheme = Literal["float", _Weights, "w1a8", "w1.58a8", "w2a8", "w4a8", "w8a8"]


def _preset(given: Any) -> Any:
    return {"decoder": "w8a8"} if given == "int8" else given


class NetworkSettings(Section):
    """The network"""

    model_variant: str = "mobilenetv3"
    """The architecture of the network to train: `mobilenetv3`, `mobilenetv3_small`, `resnet50`,
    `bimobilenet`, `bimobilenet_small`, `bimobilenet_float`, `bimobilenet_float_weights`,
    `timm/NAME` for a backbone of timm, or a name that a --plugin registers. Add `_lean` to a float
    one's name for a cheaper decoder."""
    widths: dict[str, Whole] | None = None
    """The number of channels of single layers, as in `{decode1: 16, block16: 480}`. Other layers
    keep the width that they have in the checkpoint, or else the architecture's own."""
    inherit: bool = False
    """Start from the teacher's weights. Where --widths is narrower, channels are removed and each
    layer is refitted to the teacher. Distillation then compares the kept channels directly. With
    --quantize, each layer is rounded so that its errors cancel."""
    frame_size: Annotated[int, Field(ge=32, le=16384)] | None = None
    """Let the network work on smaller frames: samples of --resolution-lr are scaled to this side,
    and the refiner lifts the matte back. The weights file keeps it as its default."""
    checkpoint: Literal["published"] | UserPath | None = None
    """Start from these weights, with a new optimizer. Give a weights file, a checkpoint's folder,
    or `published` to download RobustVideoMatting's MobileNetV3 (GPL-3.0)."""
    backbone_weights: Literal["imagenet", "none"] | UserPath | None = None
    """The backbone's first weights when there is no --checkpoint: a file, `imagenet` or `none`.
    By default a backbone starts from ImageNet weights if it has any."""
    sync_bn: Literal["global", "node", "off"] = "global"
    """Share BatchNorm's statistics among all ranks, among the ranks of a node, or not at all."""
    freeze: Several[str] | None = None
    """Do not train the layers or parameters that match these patterns, as in `backbone,**.gru`.
    `*` stands for one part of a dotted name, and `**` for any number. See also --freeze-bn."""
    freeze_bn: bool = False
    """Normalise with BatchNorm's stored statistics, and never update them."""
    bn_momentum: Share | None = None
    """The momentum of every BatchNorm layer. By default each layer keeps its own."""
    quantize: Annotated[dict[str, _Scheme], BeforeValidator(_preset)] | None = None
    """Train with rounded convolutions, by pattern, as in `{backbone: w4, aspp: w2a8}`. Weights have
    w1, w1.58 (three levels), w2, w4 or w8, and a8 rounds their input to 8 bits. A later pattern
    wins, and `float` exempts a layer. `int8` stands for `{decoder: w8a8}`. By default the network
    is rounded as in its checkpoint."""
    activation_checkpointing: bool = False
    """Save memory by running each block of the network again in the backward pass."""
