"""Moving a network's weights onto an 8-bit grid, so that its outputs change least."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mattekd.export.int8.footage import Clip
from mattekd.inference.in_torch import to_floats
from mattekd.model.blocks.ops import rescale
from mattekd.model.network import Network
from mattekd.model.quantize import evening_gains, reads_joined_maps
from mattekd.ratios import default_ratio

LARGEST = 127
"""The largest level of a weight."""
_FEWEST_WEIGHTS = 2048
_FRAMES_APART = 5
_PATCHES_A_FRAME = 128
_DAMPING = 0.01


class Observed(NamedTuple):
    """A frame, with the states that the frames before it have left."""

    frame: np.ndarray
    states: list[np.ndarray]


def is_worth_storing(weights: int, groups: int) -> bool:
    """Small and depthwise layers hold few of the weights, and are the most easily harmed."""
    return groups == 1 and weights >= _FEWEST_WEIGHTS


class _Gain(nn.Module):
    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.gain = nn.Parameter(gain.view(1, -1, 1, 1), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class _Inputs:
    """What a convolution reads: each channel's peak, and the second moments of its patches."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self.peaks = torch.zeros(conv.in_channels)
        self.moments = torch.zeros(conv.weight[0].numel(), conv.weight[0].numel())
        self._generator = torch.Generator().manual_seed(0)

    def observe(self, conv: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        (x,) = inputs[0]
        self.peaks = self.peaks.maximum(x.abs().amax((1, 2)))
        count = min(_PATCHES_A_FRAME, x[0].numel())
        rows, columns = (
            torch.randint(side, (count, 1), generator=self._generator)
            .add(step * (torch.arange(kernel) - kernel // 2))
            .clamp(0, side - 1)
            for side, kernel, step in zip(x.shape[1:], conv.kernel_size, conv.dilation, strict=True)
        )
        patches = x[:, rows[:, :, None], columns[:, None]].transpose(0, 1).flatten(1)
        self.moments.addmm_(patches.T, patches)


@torch.no_grad()
def round_weights(
    network: Network, clips: Sequence[Clip], ratio: float | None
) -> tuple[Network, list[Observed]]:
    """Return a rounded copy, which is fit only for export, and the frames that it is based on.

    Each output channel has its own grid, so folding a BatchNorm in keeps the weights on it.
    """
    network = copy.deepcopy(network)
    network.round(None)  # Its weights are rounded already, and the graph will round its inputs.
    layers = {
        path: (conv, _Inputs(conv))
        for path, conv in network.named_modules()
        if isinstance(conv, nn.Conv2d)
        and (path.startswith("decoder.") or is_worth_storing(conv.weight.numel(), conv.groups))
    }
    observed = [
        each for clip in clips for each in _play(network, clip, ratio, dict(layers.values()))
    ]
    for path, (conv, inputs) in layers.items():
        if not inputs.peaks.any():
            continue
        if reads_joined_maps(path):
            gain = evening_gains(inputs.peaks)
            conv.weight /= gain.view(1, -1, 1, 1)
            gains = gain.repeat_interleave(conv.weight[0, 0].numel())
            inputs.moments *= gains.outer(gains)
            network.set_submodule(path, nn.Sequential(_Gain(gain), conv))
        conv.weight.copy_(
            round_rows(conv.weight.flatten(1), inputs.moments).view(conv.weight.shape)
        )
    return network, observed


def _play(
    network: Network, clip: Clip, ratio: float | None, watched: dict[nn.Conv2d, _Inputs]
) -> list[Observed]:
    height, width = clip[0].shape[:2]
    ratio = ratio or default_ratio((width, height), network.frame_size)
    observed, states = [], list[Tensor]()
    for number, frame in enumerate(clip):
        hooks = []
        if number % _FRAMES_APART == 0 or number == len(clip) - 1:
            observed.append(Observed(frame, [state.numpy() for state in states]))
            hooks = [conv.register_forward_pre_hook(each.observe) for conv, each in watched.items()]
        states = network.decode(rescale(to_floats([frame]), ratio), states, 1)[2]
        for hook in hooks:
            hook.remove()
    return observed


def round_rows(weights: Tensor, moments: Tensor) -> Tensor:
    """Round one input's weights at a time, and let the later inputs make up for the error.

    This is GPTQ (Frantar et al., 2022). `moments` is the sum of x·xᵀ over the inputs x.
    """
    peaks, peak_places = weights.abs().max(1)
    steps = peaks.clamp(min=torch.finfo(weights.dtype).tiny * LARGEST) / LARGEST
    levels = (weights / steps[:, None]).T.contiguous()
    # The largest weight of each row stays as it is, since the grid is later found from it.
    pinned = torch.zeros_like(levels).scatter_(0, peak_places[None], 1) * levels.round()
    lowest, highest = (pinned.where(pinned != 0, limit) for limit in (-LARGEST, LARGEST))
    moments = moments.double()
    moments = moments + _DAMPING * moments.diagonal().mean() * torch.eye(len(moments))
    shares = torch.linalg.cholesky(torch.linalg.cholesky(moments).cholesky_inverse(), upper=True)
    shares = (shares / shares.diagonal()[:, None]).T.to(levels.dtype).contiguous()
    errors = torch.zeros_like(levels)
    for n in range(len(levels)):
        wanted = levels[n] - shares[n, :n] @ errors[:n]
        levels[n] = wanted.round().clamp_(lowest[n], highest[n])
        errors[n] = wanted - levels[n]
    return levels.T * steps[:, None]
