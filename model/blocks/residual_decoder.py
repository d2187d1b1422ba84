"""A binary decoder in which a shortcut goes round every binary convolution.

BiMatting's decoder has none, so all that it knows must pass through signs. Here float 1x1
convolutions carry the features from stage to stage, and binary blocks only add to them, as in
Bi-Real Net (Liu et al., 2018). Tensors are (B·T, C, H, W), and states (B, C, H, W).
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mattekd.model.blocks.binary_block import QUIET_GAIN, BinaryBlock
from mattekd.model.blocks.layers import FloatConv2d, PReLU, float_unit
from mattekd.model.blocks.ops import blend, crop, join_frames, rescale, split_frames

_GATE_WIDTH = 16


def _linear_unit(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(FloatConv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


class _SceneGate(nn.Module):
    """Weighs the channels by the whole image (Hu et al., 2018), in the ASPP's place."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fit = nn.Identity() if inputs == outputs else _linear_unit(inputs, outputs)
        self.weigh = nn.Sequential(
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(outputs, _GATE_WIDTH, 1), PReLU(_GATE_WIDTH)),
            *(nn.Conv2d(_GATE_WIDTH, outputs, 1), nn.Sigmoid()),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.fit(x)
        return x * self.weigh(x)


class _Smoother(nn.Module):
    """A running mean of each pixel's features, which forgets faster where they change more.

    It averages away the signs that flip from frame to frame. A mean cannot drift, as a GRU can.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.change = FloatConv2d(channels, 1, 1)
        nn.init.constant_(self.change.weight, 6 / channels)
        nn.init.constant_(self.change.get_parameter("bias"), -1)

    def forward(self, x: Tensor, state: Tensor | None, frames: int) -> tuple[Tensor, Tensor]:
        inputs, means = split_frames(x, frames), []
        mean = torch.zeros_like(inputs[0]) if state is None else state.to(x.dtype)
        for frame in inputs:
            # A clip begins from zeros, which are no features to average with.
            mean = torch.where(mean == 0, frame, mean)
            share = self.change((frame - mean).abs()).sigmoid()
            means.append(mean := blend(mean, frame, share.to(frame.dtype)))
        return join_frames(means), mean


class _Stage(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block = BinaryBlock(channels, channels, gain=QUIET_GAIN)
        self.gru = _Smoother(channels)  # Every variant's states are tapped under this name.

    def forward(self, x: Tensor, state: Tensor | None, frames: int) -> tuple[Tensor, Tensor]:
        return self.gru(self.block(x), state, frames)


class _UpsamplingStage(_Stage):
    def __init__(self, below: int, skip: int, channels: int) -> None:
        super().__init__(channels)
        self.squeeze = _linear_unit(below, channels)
        self.skip = _linear_unit(skip, channels)
        self.prelu = PReLU(channels)

    def forward(  # type: ignore[override]
        self, x: Tensor, skip: Tensor, state: Tensor | None, frames: int
    ) -> tuple[Tensor, Tensor]:
        joined = self.skip(skip) + crop(rescale(self.squeeze(x), 2), skip.shape[-2:])
        return super().forward(self.prelu(joined), state, frames)


class ResidualDecoder(nn.Module):
    """Like the lean decoder, it ends at stride 2 and leaves the rest to the refiner."""

    lean = True

    def __init__(self, skips: Sequence[int], widths: Mapping[str, int]) -> None:
        super().__init__()
        w4, w3, w2, w1 = (widths[f"decode{stage}"] for stage in (4, 3, 2, 1))
        self.decode4 = _Stage(w4)
        self.decode3 = _UpsamplingStage(w4, skips[2], w3)
        self.decode2 = _UpsamplingStage(w3, skips[1], w2)
        self.decode1 = _UpsamplingStage(w2, skips[0], w1)
        self.decode0 = nn.Sequential(*float_unit(w1, widths["hidden"], 1))

    def forward(
        self,
        s0: Tensor,
        features: list[Tensor],
        states: Sequence[Tensor | None],
        frames: int,
        project: Callable[[Tensor], Tensor],
        depth: int = 5,
    ) -> tuple[Tensor, None, list[Tensor]]:
        """See `Decoder.forward`. This one makes no coarse prediction."""
        r1, r2, r3, r4 = states
        x, state = self.decode4(features.pop(), r4, frames)
        new = [state]
        for stage, old in [(self.decode3, r3), (self.decode2, r2), (self.decode1, r1)][: depth - 1]:
            x, state = stage(x, features.pop(), old, frames)
            new.insert(0, state)
        return self.decode0(x) if depth == 5 else x, None, new


def residual_head(
    features: Sequence[int], widths: Mapping[str, int]
) -> tuple[nn.Module, nn.Module]:
    return _SceneGate(features[3], widths["decode4"]), ResidualDecoder(features[:3], widths)
