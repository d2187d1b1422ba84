"""Carrying a corrected frame to its neighbours, after MiVOS (Cheng et al., 2021)."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.errors import MattekdError
from mattekd.model.network import MattingNetwork
from mattekd.model.ops import channels_last, normalize, resize
from mattekd.storage.weights import load_strictly, read_part

FUSION_PART = "fusion"
_MOST_TOKENS = 96 * 96
_STRIDE = 4
_WEIGHTS = {"colour": 8.0, "f2": 8.0, "f3": 8.0, "f4": 4.0, "place": 40.0}
"""On each cue's mean squared distance, in the attention's logits. Places span 0 to 1."""


class Tokens(NamedTuple):
    """What each place of some frames looks like, on a coarse grid."""

    cues: list[Tensor]
    """Maps (N, C, h, w)."""

    @classmethod
    @torch.no_grad()
    def of(cls, network: MattingNetwork, frames: Tensor) -> "Tokens":
        """Describe frames (N, 3, H, W) by their colour and the network's features."""
        height, width = frames.shape[-2:]
        stride = max(_STRIDE, math.sqrt(height * width / _MOST_TOKENS))
        grid = math.ceil(height / stride), math.ceil(width / stride)
        dtype = next(network.project_mat.parameters()).dtype
        _, f2, f3, f4 = network.backbone(frames.to(dtype))
        maps = (F.adaptive_avg_pool2d(frames, grid), f2, f3, network.aspp(f4))
        return cls([resize(cue.float(), grid) for cue in maps])

    def at(self, frames: slice) -> "Tokens":
        return Tokens([cue[frames] for cue in self.cues])


@torch.no_grad()
def carry(key: Tokens, old: Tensor, corrected: Tensor, others: Tokens, size: torch.Size) -> Tensor:
    """Carry one frame's correction (1, 1, H, W) to N others, by attention.

    Returns (N, 3, *size): the corrected alpha, what was added, and what was taken away.
    """
    grid = key.cues[0].shape[2], key.cues[0].shape[3]
    change = corrected - old
    values = torch.cat([corrected, change.clamp(min=0), (-change).clamp(min=0)], dim=1)
    values = F.adaptive_avg_pool2d(values.float(), grid)[0].flatten(1).T
    with torch.autocast(old.device.type, enabled=False):
        (keys,) = _vectors(key, key)
        bias = keys.square().sum(1)  # −|q − k|² is 2q·k − |k|², but for a constant.
        carried = [
            torch.cat(
                [
                    torch.addmm(-bias, q, keys.T, alpha=2).softmax(1) @ values
                    for q in queries.split(1024)
                ]
            )
            for queries in _vectors(others, key)
        ]
    return resize(torch.stack(carried).mT.unflatten(2, grid), size)


def _vectors(tokens: Tokens, key: Tokens) -> Tensor:
    """Return (N, places, D), with each cue on the scale that it has in the keyframe."""
    *weights, place_weight = _WEIGHTS.values()
    parts = []
    for cue, reference, weight in zip(tokens.cues, key.cues, weights, strict=True):
        variance, mean = torch.var_mean(reference, dim=(2, 3), keepdim=True, correction=0)
        parts.append((cue - mean) * (weight / (variance.sum() + 1e-6)).sqrt())
    frames, _, height, width = parts[0].shape
    axes = (torch.arange(side, device=parts[0].device) for side in (height, width))
    places = torch.stack(torch.meshgrid(*axes, indexing="ij")) / max(height, width)
    parts.append((place_weight**0.5 * places).expand(frames, -1, -1, -1))
    return torch.cat(parts, dim=1).flatten(2).mT


def plain_change(carried: Tensor) -> Tensor:
    """Return what to add to the old alpha, with no learned fusion."""
    return carried[:, 1:2] - carried[:, 2:3]


class FusionNetwork(nn.Module):
    """Improves on `plain_change`, with which it starts."""

    def __init__(self) -> None:
        super().__init__()

        def conv(inputs: int = 32, outputs: int = 32) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.first = conv(inputs=9)
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(2))
        self.last = conv(outputs=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, frames: Tensor, old: Tensor, carried: Tensor, distances: Tensor) -> Tensor:
        """Return what to add to the old alpha. `distances` (N,) are shares of the reach."""
        near = distances.view(-1, 1, 1, 1).expand_as(old)
        x = torch.cat([normalize(frames), old, carried, near, 1 - near], dim=1)
        x = self.first(channels_last(x.to(next(self.last.parameters()).dtype))).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        # Where nothing was corrected, nothing may change.
        touched = F.max_pool2d(carried[:, 1:].sum(1, keepdim=True), 9, 1, 4)
        return plain_change(carried) + (10 * touched).clamp(max=1) * self.last(x).float()


def load_fusion(path: Path) -> FusionNetwork:
    """Read a run's `fusion.safetensors`, or its checkpoint."""
    if not (weights := read_part(path, FUSION_PART)):
        raise MattekdError(f"{path} holds no fusion network. `--passes fusion` trains one.")
    load_strictly(fusion := FusionNetwork(), weights, f"{path} does not fit the fusion network")
    return fusion.eval().requires_grad_(False)
