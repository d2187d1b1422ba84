"""MattingNetwork: backbone, ASPP, recurrent decoder, projections and refiner."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mattekd.errors import suggestion
from mattekd.model.backbones import Backbone, BiMobileNet, MobileNetV3, ResNet50
from mattekd.model.blocks.aspp import ASPP
from mattekd.model.blocks.decoder import HIDDEN_CHANNELS, Decoder
from mattekd.model.blocks.layers import BinaryConv2d, FloatConv2d, Sign
from mattekd.model.blocks.ops import rescale, resize
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.pretrained import load_backbone


class _Architecture(NamedTuple):
    backbone: Callable[[], Backbone]
    decoder_widths: tuple[int, int, int, int]
    binary: bool
    bits: tuple[int, int] | None = None
    """Of the weights and the activations, in a twin of `bimobilenet` that is not all binary."""


_BINARY = _Architecture(BiMobileNet, (128, 80, 40, 32), binary=True)
_ARCHITECTURES = {
    "mobilenetv3": _Architecture(MobileNetV3, (128, 80, 40, 32), binary=False),
    "resnet50": _Architecture(ResNet50, (256, 128, 64, 32), binary=False),
    "bimobilenet": _BINARY,
    "bimobilenet_float": _BINARY._replace(bits=(32, 32)),
    "bimobilenet_float_weights": _BINARY._replace(bits=(32, 1)),
}
VARIANTS = tuple(_ARCHITECTURES)
TWINS = {kind.bits: variant for variant, kind in _ARCHITECTURES.items() if kind.binary}
_REFINERS = ("deep_guided_filter", "fast_guided_filter")
_NO_STATE = (None, None, None, None)


class Prediction(NamedTuple):
    """All that one call predicts. Images have the input's leading dimensions and dtype."""

    rec: list[Tensor]
    """The last frame's four states, (B, C, h, w) at strides 2, 4, 8 and 16."""
    fgr: Tensor | None = None
    pha: Tensor | None = None
    seg: Tensor | None = None
    """Logits; a segmentation pass gives these in place of the other images."""
    coarse_fgr: Tensor | None = None
    coarse_pha: Tensor | None = None
    """At stride 16, from `bimobilenet` only."""


def _projection(outputs: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv=FloatConv2d(HIDDEN_CHANNELS, outputs, 1))
    return nn.Sequential(layers)


def foreground_and_alpha(output: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    residual, alpha = output.to(src.dtype).contiguous().split([3, 1], dim=1)
    return (residual + src).clamp(0, 1), alpha.clamp(0, 1)


class MattingNetwork(nn.Module):
    """A recurrent matting network, with the state-dict keys of RobustVideoMatting and BiMatting.

    Args:
        variant: "mobilenetv3", "resnet50", "bimobilenet", or one of that network's twins:
            "bimobilenet_float", and "bimobilenet_float_weights" with binary activations.
        refiner: "deep_guided_filter" or "fast_guided_filter".
        pretrained_backbone: True downloads ImageNet weights for a float backbone; a path loads
            a classifier's weights into any backbone.
    """

    def __init__(
        self,
        variant: str = "mobilenetv3",
        refiner: str = "deep_guided_filter",
        pretrained_backbone: bool | str | PathLike[str] = False,
    ) -> None:
        super().__init__()
        for name, known in ((variant, VARIANTS), (refiner, _REFINERS)):
            if name not in known:
                raise ValueError(
                    f"'{name}' is none of {', '.join(known)}.{suggestion(name, known)}"
                )
        backbone, widths, binary, bits = _ARCHITECTURES[variant]
        self.variant = variant
        self.backbone = backbone()
        self.aspp = ASPP(self.backbone.channels[3], widths[0], binary)
        self.decoder = Decoder(self.backbone.channels[:3], widths, binary)
        self.project_mat = _projection(4)
        self.project_seg = _projection(1)
        deep = refiner == "deep_guided_filter"
        self.refiner = DeepGuidedFilter(binary) if deep else FastGuidedFilter()
        if bits is not None:
            self._make_twin(*bits)
        if pretrained_backbone:
            file = None if pretrained_backbone is True else pretrained_backbone
            load_backbone(self.backbone, variant, file)

    def _make_twin(self, weight_bits: int, activation_bits: int) -> None:
        # The one key that tells a twin's file from a binary network's.
        self.register_buffer("bits", torch.tensor([weight_bits, activation_bits]))
        for module in self.modules():
            if isinstance(module, BinaryConv2d):
                module.binary = weight_bits == 1
            elif isinstance(module, Sign):
                module.binary = activation_bits == 1

    def forward(
        self,
        src: Tensor,
        r1: Tensor | None = None,
        r2: Tensor | None = None,
        r3: Tensor | None = None,
        r4: Tensor | None = None,
        downsample_ratio: float = 1,
        segmentation_pass: bool = False,
    ) -> list[Tensor]:
        """Return `fgr, pha, *rec`, or `seg, *rec` for a segmentation pass. See `predict`."""
        result = self.predict(src, (r1, r2, r3, r4), downsample_ratio, segmentation_pass)
        images = (result.fgr, result.pha, result.seg)
        return [*(image for image in images if image is not None), *result.rec]

    def predict(
        self,
        src: Tensor,
        rec: Sequence[Tensor | None] = _NO_STATE,
        downsample_ratio: float = 1,
        segmentation_pass: bool = False,
    ) -> Prediction:
        """Run on `src`: RGB in [0, 1], (B, T, 3, H, W) or one frame (B, 3, H, W).

        `rec` holds the states that the call before returned. With a ratio other than 1 the
        network sees a resized `src`, and the refiner lifts the matte back to full size.
        """
        if src.ndim not in (4, 5) or src.shape[-3] != 3:
            raise ValueError(f"src must be (B, T, 3, H, W) or (B, 3, H, W), not {tuple(src.shape)}")
        frames = src.shape[1] if src.ndim == 5 else 1
        full = src.flatten(0, -4)
        base = full if downsample_ratio == 1 else rescale(full, downsample_ratio)
        hidden, coarse, states = decode(self, base, rec, frames)

        images = {}
        if segmentation_pass:
            images["seg"] = self.project_seg(hidden).to(src.dtype)
        else:
            images["fgr"], images["pha"] = matte(self, full, base, hidden)
            if coarse is not None:
                small = resize(full, coarse.shape[-2:])
                images["coarse_fgr"], images["coarse_pha"] = foreground_and_alpha(coarse, small)
        return Prediction(states, **{k: v.unflatten(0, src.shape[:-3]) for k, v in images.items()})


def decode(
    network: MattingNetwork, base: Tensor, rec: Sequence[Tensor | None], frames: int
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Run all that comes before the projections, on (B·T, 3, h, w). See `Decoder.forward`."""
    # A 16-bit network may be given fp32 frames, which the refiner and the residual then keep.
    image = base.to(next(network.project_mat.parameters()).dtype)
    features = [*network.backbone(image)]
    features[-1] = network.aspp(features[-1])
    return network.decoder(image, features, rec, frames, network.project_mat)


def matte(
    network: MattingNetwork, full: Tensor, base: Tensor, hidden: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the foreground and the alpha of `full`, refined unless that is `base` itself."""
    output = network.project_mat(hidden)
    if base is not full:
        output = network.refiner(full, base, output, hidden)
    fgr, pha = foreground_and_alpha(output, full)
    return fgr, _revivable(pha, output[:, 3:]) if output.requires_grad else pha


def _revivable(alpha: Tensor, unclamped: Tensor) -> Tensor:
    """Let the gradient through the clamp in a frame that is all empty or all solid.

    Otherwise a network that once predicts only such frames has no gradient, and never recovers.
    """
    values = alpha.detach()
    stuck = (values.amax((2, 3), keepdim=True) == 0) | (values.amin((2, 3), keepdim=True) == 1)
    return alpha.addcmul(unclamped - unclamped.detach(), stuck.to(alpha.dtype))
