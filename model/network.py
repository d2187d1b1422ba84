"""Any network, and ours: backbone, ASPP, recurrent decoder, projections and refiner."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import BadValueError, suggestion
from mattekd.lifting import foreground, unclamped_alpha
from mattekd.model import description
from mattekd.model.architectures import DEFAULT_VARIANT, architecture_of
from mattekd.model.architectures.base import LEAN_SUFFIX
from mattekd.model.architectures.twins import make_twin
from mattekd.model.blocks.layers import FloatConv2d
from mattekd.model.blocks.ops import at_least_fp32, halve, rescale, resize
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.description import Description
from mattekd.model.parts import (
    PARTS,
    PREDICTED,
    STAGES,
    Aliases,
    Call,
    Mode,
    Prediction,
    Tappable,
    part_of,
)
from mattekd.model.quantize import quantize

_REFINERS = ("deep_guided_filter", "fast_guided_filter")
_NO_STATE = (None, None, None, None)
Decoded = tuple[Tensor, Tensor | None, list[Tensor]]
"""What the projections read, the coarse residual‖alpha if there is one, and the new states."""


def _recurrent_half(output: tuple[Tensor, Tensor]) -> Tensor:
    return output[0].chunk(2, dim=1)[1]


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv=FloatConv2d(inputs, outputs, 1))
    return nn.Sequential(layers)


def foreground_and_alpha(output: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    residual, alpha = output.to(src.dtype).contiguous().split([3, 1], dim=1)
    return (residual + src).clamp(0, 1), alpha.clamp(0, 1)


class Network(Tappable, ABC):
    """What is trained, saved, exported and run. A subclass says how frames are decoded."""

    aliases: ClassVar[Aliases] = PREDICTED
    lean = False
    """Whether it decodes to half the size, so that the refiner always runs."""
    has_other_widths = False
    """Whether another tool has pruned layers that `widths` does not name."""
    quantize: dict[str, str] | None = None
    """How its convolutions are rounded, by pattern."""
    project_mat: nn.Module
    project_seg: nn.Module
    refiner: DeepGuidedFilter | FastGuidedFilter

    def __init__(
        self,
        variant: str,
        widths: dict[str, int],
        frame_size: int | None,
        is_published: bool = False,
    ) -> None:
        """A published variant at its published widths, or a twin of one, needs no description."""
        super().__init__()
        self.variant, self.widths, self.is_published = variant, widths, is_published
        self.frame_size = frame_size

    @abstractmethod
    def decode(self, base: Tensor, rec: Sequence[Tensor | None], frames: int) -> Decoded:
        """Run all that comes before the projections, on (B·T, 3, h, w). See `Decoder.forward`."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Return the modules that activation checkpointing runs again."""

    @property
    def frame_size(self) -> int | None:
        encoded = self.markers().get(description.KEY)
        return None if encoded is None else Description.decode(encoded).frame_size

    @frame_size.setter
    def frame_size(self, size: int | None) -> None:
        encoded = None
        if size is not None or self.quantize or not self.is_published:
            encoded = Description(self.variant, self.widths, size, self.quantize).encode()
        self._description = encoded  # Not a buffer: some converters fail on one of bytes.

    def round(self, patterns: Mapping[str, str] | None) -> None:
        """Round the convolutions from now on, and say so in the description."""
        quantize(self.root, patterns or {})
        self.quantize = dict(patterns) if patterns else None
        self.frame_size = self.frame_size

    def markers(self) -> dict[str, Tensor]:
        """Return the entries of the state dict that say what the network is."""
        described = {} if self._description is None else {description.KEY: self._description}
        return dict(self.named_buffers(recurse=False)) | described

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self.markers().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        state_dict.pop(prefix + description.KEY, None)  # This is torch's own copy of the dict.
        super()._load_from_state_dict(state_dict, prefix, *more)

    def with_own_keys(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename the keys of weights that were saved without mattekd."""
        return dict(weights)

    def run(self, src: Tensor, call: Call) -> Prediction:
        return self.predict(src, call.rec, call.downsample_ratio, call.mode is Mode.SEGMENTATION)

    def forward(
        self,
        src: Tensor,
        *rec: Tensor | None,
        downsample_ratio: float = 1,
        segmentation_pass: bool = False,
    ) -> list[Tensor]:
        """Return `fgr, pha, *rec`, or `seg, *rec` for a segmentation pass. See `predict`."""
        result = self.predict(src, rec, downsample_ratio, segmentation_pass)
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
        hidden, coarse, states = self.decode(base, rec, frames)

        images = {}
        if segmentation_pass:
            logits = self.project_seg(hidden).to(src.dtype)
            images["seg"] = resize(logits, base.shape[-2:]) if self.lean else logits
        else:
            images["fgr"], images["pha"] = matte(self, full, base, hidden)
            if coarse is not None:
                small = resize(full, coarse.shape[-2:])
                images["coarse_fgr"], images["coarse_pha"] = foreground_and_alpha(coarse, small)
        images = {name: image.unflatten(0, src.shape[:-3]) for name, image in images.items()}
        return self.prediction(Prediction(states, **images))


class MattingNetwork(Network):
    """A recurrent matting network, with the state-dict keys of RobustVideoMatting and BiMatting.

    Args:
        variant: "mobilenetv3", "mobilenetv3_small", "resnet50", "timm/NAME", a registered name,
            "bimobilenet_small", "bimobilenet", or one of that network's twins: "bimobilenet_float",
            and "bimobilenet_float_weights" with binary activations. A float variant's name may end
            in "_lean", for a decoder that stops at half the size and always uses the refiner.
        refiner: "deep_guided_filter" or "fast_guided_filter".
        pretrained_backbone: True downloads ImageNet weights for a float backbone; a path loads
            a classifier's weights into any backbone.
        widths: The channels of the layers that are not to have their default, by layer.
        frame_size: The long side in pixels that the network was trained to see, if it has one.
    """

    aliases: ClassVar[Aliases] = {
        **Tappable.aliases,
        **{f"r{n}": (f"decoder.decode{n}.gru", _recurrent_half) for n in (1, 2, 3, 4)},
        **PREDICTED,
    }
    # The binary 1x1 branches are left out, since a float network has no partner for them.
    common_blocks = (
        "aspp.aspp1",
        "decoder.decode4.gru.ih",
        "decoder.decode4.gru.hh",
        *(f"decoder.decode{n}.{name}" for n in (3, 2, 1) for name in ("conv", "gru.ih", "gru.hh")),
        "decoder.decode0.conv",
        "refiner.conv",
    )
    """The blocks that have the same job and stride in every variant."""

    def __init__(
        self,
        variant: str = DEFAULT_VARIANT,
        refiner: str = "deep_guided_filter",
        pretrained_backbone: bool | str | PathLike[str] = False,
        *,
        widths: Mapping[str, int] | None = None,
        frame_size: int | None = None,
    ) -> None:
        if refiner not in _REFINERS:
            nearest = suggestion(refiner, _REFINERS)
            raise BadValueError(f"'{refiner}' is none of {', '.join(_REFINERS)}.{nearest}")
        architecture = architecture_of(variant)
        if architecture.is_whole:
            raise BadValueError(
                f"'{variant}' is a whole network, and has no backbone for this one."
            )
        widths = architecture.all_widths(widths or {})
        is_published = bool(architecture.published_key) and widths == architecture.all_widths({})
        super().__init__(variant, widths, frame_size, is_published)
        binary_refiner = architecture.binary and not architecture.lean
        self.backbone = architecture.build_backbone(widths)
        self.aspp, self.decoder = architecture.build_head(self.backbone.channels, widths)
        self.lean = bool(self.decoder.lean)
        self.project_mat = _projection(widths["hidden"], 4)
        self.project_seg = _projection(widths["hidden"], 1)
        self.refiner = (
            DeepGuidedFilter(widths["hidden"], widths["refiner"], binary_refiner)
            if refiner == "deep_guided_filter"
            else FastGuidedFilter()
        )
        if architecture.bits is not None:
            make_twin(self, *architecture.bits)
        if pretrained_backbone:
            file = None if pretrained_backbone is True else pretrained_backbone
            self.backbone.load_pretrained(variant.removesuffix(LEAN_SUFFIX), file)

    def blocks(self) -> list[nn.Module]:
        return [*self.backbone.blocks(), *self.decoder.children(), self.refiner]

    def last_stage(self, taps: Collection[str]) -> str | None:
        paths = [f"{self.aliases[tap][0] if tap in self.aliases else tap}." for tap in taps]
        for count in range(1, len(STAGES) + 1):
            if all(path.startswith(tuple(f"{s}." for s in STAGES[:count])) for path in paths):
                return STAGES[count - 1]
        return None

    def run(self, src: Tensor, call: Call) -> Prediction:
        if call.mode is Mode.BACKBONE or call.last_stage == "backbone":
            return Tappable.run(self, src, call)
        rec: Any = (*_NO_STATE, *call.rec)[-4:]  # An earlier call may have stopped before some.
        if call.last_stage is None:
            return Network.run(self, src, call._replace(rec=rec))
        base = src.flatten(0, 1)
        base = base if call.downsample_ratio == 1 else rescale(base, call.downsample_ratio)
        depth = STAGES.index(call.last_stage) - STAGES.index("aspp")
        return Prediction(self.decode(base, rec, src.shape[1], depth)[2])

    def modes_of(self, tap: str) -> frozenset[Mode]:
        if tap in PREDICTED:
            return super().modes_of(tap)
        return PARTS[part_of(self.aliases[tap][0] if tap in self.aliases else tap)]

    def forward(  # type: ignore[override]
        self,
        src: Tensor,
        r1: Tensor | None = None,
        r2: Tensor | None = None,
        r3: Tensor | None = None,
        r4: Tensor | None = None,
        downsample_ratio: float = 1,
        segmentation_pass: bool = False,
    ) -> list[Tensor]:
        """With the arguments of RobustVideoMatting's."""
        return super().forward(
            src,
            r1,
            r2,
            r3,
            r4,
            downsample_ratio=downsample_ratio,
            segmentation_pass=segmentation_pass,
        )

    def decode(
        self, base: Tensor, rec: Sequence[Tensor | None], frames: int, depth: int = 5
    ) -> Decoded:
        """Run `depth` of the decoder's five stages."""
        # A 16-bit network may be given fp32 frames, which the refiner and the residual then keep.
        image = base.to(next(self.project_mat.parameters()).dtype)
        features = [*self.backbone(image)]
        if not self.backbone.rounds_up:
            for index, stride in enumerate((2, 4, 8, 16)):
                size = [(side + stride - 1) // stride for side in image.shape[-2:]]
                if torch.jit.is_tracing() or list(features[index].shape[-2:]) != size:
                    features[index] = resize(features[index], size)
        features[-1] = self.aspp(features[-1])
        if depth == 0:
            return features[-1], None, []
        return self.decoder(image, features, rec or _NO_STATE, frames, self.project_mat, depth)


def with_our_decoder(network: Tappable, user: str) -> MattingNetwork:
    """Refuse a network that lacks the layers which a feature reads."""
    if not isinstance(network, MattingNetwork):
        raise BadValueError(
            f"{user} reads the layers of mattekd's own networks, which a plugin's whole one lacks."
        )
    return network


def matte(network: Network, full: Tensor, base: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the foreground and the alpha of `full`, refined unless that is `base` itself."""
    if network.lean:
        return lifted(full, small_maps(network, base, hidden), lean=True)
    output = network.project_mat(hidden)
    if base is not full:
        output = network.refiner(full, base, output, hidden)
    fgr, pha = foreground_and_alpha(output, full)
    return fgr, _revivable(pha, output[:, 3:])


def small_maps(network: Network, base: Tensor, hidden: Tensor) -> Tensor:
    """Return all that is needed of the network to matte a larger frame. See lifting.py."""
    output, guide = network.project_mat(hidden), halve(base) if network.lean else base
    slope, offset = network.refiner.coefficients(guide, output, hidden)
    colours = [slope[:, :3], offset[:, :3]]
    if network.lean:
        fgr, pha = (at_least_fp32(x) for x in foreground_and_alpha(output, guide))
        colours = [_nearby(fgr, pha.detach()), _nearby(guide, 1 - pha.detach())]
    return torch.cat([slope[:, 3:], offset[:, 3:], *colours], dim=1)


def _nearby(colours: Tensor, share: Tensor) -> Tensor:
    """Average the colours around each place, those with a whole share far above the mixed ones."""
    weights = share * share
    weights = weights * weights + 1e-4
    sums = F.avg_pool2d(F.pad(torch.cat([colours * weights, weights], 1), (2, 2, 2, 2)), 5, 1)
    return sums[:, :3] / sums[:, 3:]


def lifted(
    full: Tensor, maps: Tensor, lean: bool, has_foreground: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the foreground, or else the frame, and the alpha."""
    frame, maps = at_least_fp32(full), resize(maps, full.shape[-2:])
    pha = (unclamped := unclamped_alpha(frame, maps)).clamp(0, 1)
    fgr = foreground(frame, maps, pha.detach(), lean) if has_foreground else frame
    return fgr.to(full.dtype), _revivable(pha, unclamped).to(full.dtype)


def _revivable(alpha: Tensor, unclamped: Tensor) -> Tensor:
    """Let the gradient through the clamp in a frame that is all empty or all solid.

    Otherwise a network that once predicts only such frames has no gradient, and never recovers.
    It falls with the distance beyond the clamp. Training steepens the alpha without end, and one
    missed person would come to outweigh all other frames.
    """
    if not alpha.requires_grad:
        return alpha
    values = alpha.detach()
    stuck = (values.amax((2, 3), keepdim=True) == 0) | (values.amin((2, 3), keepdim=True) == 1)
    share = stuck / (1 + (unclamped.detach() - values).abs())
    return alpha.addcmul(unclamped - unclamped.detach(), share.to(alpha.dtype))
