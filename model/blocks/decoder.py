"""The recurrent decoder. Tensors are (B·T, C, H, W), and states (B, C, H, W)."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from mattekd.model.blocks.gru import ConvGRU, gated
from mattekd.model.blocks.layers import FloatConv2d, LastReLU, Shift, bconv, binary_unit, float_unit
from mattekd.model.blocks.ops import (
    at_least_fp32,
    channels_last,
    crop,
    halve,
    join_wide,
    rescale,
    resize,
)


def edge_mask(coarse_pha: Tensor) -> Tensor:
    """Mark the coarse matte's edges: what does not survive halving and doubling."""
    solid = at_least_fp32((coarse_pha > 0).to(coarse_pha.dtype))
    size = solid.shape[-2:]
    # max(side // 2, 1), as arithmetic that an export can follow.
    blurred = resize(resize(solid, [side // 2 + 1 // side for side in size]), size)
    return ((blurred - solid).abs() >= 0.01).to(coarse_pha.dtype)


def _upsample_and_join(x: Tensor, *skips: Tensor) -> Tensor:
    return join_wide([crop(rescale(x, 2), skips[0].shape[-2:]), *map(channels_last, skips)])


def _pyramid(image: Tensor) -> list[Tensor]:
    half = halve(image)
    quarter = halve(half)
    return [half, quarter, halve(quarter)]


def _fit(mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else resize(mask, x.shape[-2:])


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, hidden: int, binary: bool, lean: bool) -> None:
        super().__init__()
        self.gru = ConvGRU(channels, binary, lean=lean)
        self.conv = nn.Sequential(*binary_unit(channels, hidden, 3)) if binary else None

    def forward(self, x: Tensor, state: Tensor | None, frames: int) -> tuple[Tensor, Tensor]:
        return self.gru(x, state, frames)


class _UpsamplingStage(nn.Module):
    def __init__(
        self, below: int, skips: int, outputs: int, binary: bool, squeezed: int | None
    ) -> None:
        """A lean stage mixes the channels from below into at most `squeezed`, before they grow."""
        super().__init__()
        self.squeeze = None
        if squeezed is not None:
            self.squeeze = FloatConv2d(below, min(below, squeezed), 1, bias=False)
            below = self.squeeze.out_channels
        inputs = below + skips
        self.conv = nn.Sequential(*(binary_unit if binary else float_unit)(inputs, outputs, 3))
        self.conv_1x1 = nn.Sequential(*binary_unit(inputs, outputs, 1)) if binary else None
        self.gru = ConvGRU(outputs, binary, masked=binary, lean=squeezed is not None)

    def forward(
        self,
        x: Tensor,
        skips: Sequence[Tensor],
        state: Tensor | None,
        frames: int,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        x = _upsample_and_join(x if self.squeeze is None else self.squeeze(x), *skips)
        mask = _fit(mask, x)
        return self.gru(gated(self.conv, self.conv_1x1, x, mask), state, frames, mask)


class _OutputStage(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int, binary: bool, lean: bool) -> None:
        super().__init__()

        def branch(kernel: int) -> nn.Sequential:
            first = (
                [*bconv(inputs, middle, kernel), nn.BatchNorm2d(middle), nn.ReLU(inplace=True)]
                if binary
                else float_unit(inputs, middle, kernel)
            )
            *second, relu = float_unit(middle, outputs, 1 if lean else kernel)
            return nn.Sequential(*first, *second, LastReLU() if binary else relu)

        self.conv = branch(3)
        if isinstance(shift := self.conv[0], Shift):
            shift.inplace = True  # The 1x1 branch has had the input by then.
        self.conv_1x1 = branch(1) if binary else None

    def forward(self, x: Tensor, image: Tensor | None, mask: Tensor | None) -> Tensor:
        x = x if image is None else _upsample_and_join(x, image)
        if self.conv_1x1 is None or mask is None:
            return self.conv(x)
        mask = resize(mask, x.shape[-2:])
        return self.conv_1x1(x).addcmul_(self.conv(x), mask)


class Decoder(nn.Module):
    """Five stages from stride 16 to stride 1. The binary one spends its 3x3s on the edges.

    The lean one ends at stride 2, and leaves the rest to the refiner. Its stages do not see the
    image, whose three channels would keep a runtime from working in whole blocks of 8 or 16. They
    squeeze what comes from below, and their gates are 1x1, as is the last convolution.
    """

    def __init__(
        self, skips: Sequence[int], widths: Mapping[str, int], binary: bool, lean: bool = False
    ) -> None:
        """Take the widths of f1 to f3, and the decoder's own by layer."""
        super().__init__()
        self.lean, colours = lean, 0 if lean else 3
        w4, w3, w2, w1, w0 = (widths[f"decode{stage}"] for stage in (4, 3, 2, 1, 0))
        s3, s2, s1 = (widths[f"squeeze{stage}"] if lean else None for stage in (3, 2, 1))
        self.decode4 = _Bottleneck(w4, widths["hidden"], binary, lean)
        self.decode3 = _UpsamplingStage(w4, skips[2] + colours, w3, binary, s3)
        self.decode2 = _UpsamplingStage(w3, skips[1] + colours, w2, binary, s2)
        self.decode1 = _UpsamplingStage(w2, skips[0] + colours, w1, binary, s1)
        self.decode0 = _OutputStage(w1 + colours, w0, widths["hidden"], binary, lean)

    def forward(
        self,
        s0: Tensor,
        features: list[Tensor],
        states: Sequence[Tensor | None],
        frames: int,
        project: Callable[[Tensor], Tensor],
        depth: int = 5,
    ) -> tuple[Tensor, Tensor | None, list[Tensor]]:
        """Return the hidden features, the coarse residual‖alpha if binary, and the new states.

        `features` is emptied, so that each is freed before the last stage, where memory peaks.
        Only the first `depth` stages run.
        """
        r1, r2, r3, r4 = states
        images = [] if self.lean else _pyramid(s0)

        def skips() -> list[Tensor]:
            return [features.pop(), images.pop()] if images else [features.pop()]

        x, state = self.decode4(features.pop(), r4, frames)
        coarse = None if self.decode4.conv is None else project(self.decode4.conv(x))
        mask = None if coarse is None else edge_mask(coarse[:, 3:])
        new = [state]
        for stage, old in [(self.decode3, r3), (self.decode2, r2), (self.decode1, r1)][: depth - 1]:
            x, state = stage(x, skips(), old, frames, mask)
            new.insert(0, state)
        return self.decode0(x, None if self.lean else s0, mask) if depth == 5 else x, coarse, new
