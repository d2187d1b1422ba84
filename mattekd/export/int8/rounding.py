"""Moving a network's weights onto an 8-bit grid, so that its outputs change least."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mattekd.export.int8.footage import Clip
from mattekd.export.packing import Codes
from mattekd.inference.in_torch import to_floats
from mattekd.model.blocks.ops import rescale
from mattekd.model.network import Network
from mattekd.model.quantize import LEVELS, evening_gains, grid, reads_joined_maps
from mattekd.model.transforms.rounding import round_together
from mattekd.ratios import default_ratio

_LEVELS = LEVELS["w8"]
_FEWEST_WEIGHTS = 2048
"""Small and depthwise layers hold few of the weights, and are the most easily harmed."""
_FRAMES_APART = 5
_PATCHES_A_FRAME = 128


class Observed(NamedTuple):
    """A frame, with the states that the frames before it have left."""

    frame: np.ndarray
    states: list[np.ndarray]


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
        x = inputs[0][0]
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
) -> tuple[Network, list[Codes], list[Observed]]:
    """Return a rounded copy that is fit only for export, its codes, and the frames that it saw.

    Each output channel has its own grid, so folding a BatchNorm in keeps the weights on it.
    """
    network = copy.deepcopy(network)
    network.round(None)  # Its weights are rounded already, and the graph will round its inputs.
    layers = {
        path: (conv, _Inputs(conv))
        for path, conv in network.named_modules()
        if isinstance(conv, nn.Conv2d) and conv.groups == 1
        if path.startswith("decoder.") or conv.weight.numel() >= _FEWEST_WEIGHTS
    }
    observed = [
        each for clip in clips for each in _play(network, clip, ratio, dict(layers.values()))
    ]
    stored = []
    for path, (conv, inputs) in layers.items():
        if reads_joined_maps(path):
            gain = evening_gains(inputs.peaks)
            conv.weight /= gain.view(1, -1, 1, 1)
            gains = gain.repeat_interleave(conv.weight[0, 0].numel())
            inputs.moments *= gains.outer(gains)
            network.set_submodule(path, nn.Sequential(_Gain(gain), conv))
        rounded = round_together(conv.weight.flatten(1)[None], inputs.moments[None], _LEVELS)
        codes, step = grid(rounded.view(conv.weight.shape), _LEVELS)
        conv.weight.copy_(codes * step)
        stored.append((codes.numpy(), _LEVELS))
    return network, stored, observed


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
