"""Carrying a corrected frame to its neighbours by attention, after MiVOS (Cheng et al., 2021).

MiVOS has one coarse attention. A matte's errors are mostly a pixel or two wide, so here a second
one looks at the pixels round the place that the first has found.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.model.blocks.ops import resize
from mattekd.model.network import MattingNetwork

_MOST_TOKENS = 96 * 96
_STRIDE = 4
_COARSE_WEIGHTS = {"colour": 8.0, "f2": 8.0, "f3": 8.0, "aspp": 4.0, "place": 40.0}
"""On each cue's mean squared distance, in the attention's logits. Places span 0 to 1."""
_RADIUS = 2
_COLOUR_WEIGHT, _ALPHA_WEIGHT, _OFFSET_WEIGHT = 200.0, 30.0, 0.1
"""The same for the fine attention, whose offsets are in pixels."""
_NO_MATCH = 8.0
"""Where every pixel is further than this, the coarse attention's answer stands."""


class Appearance(NamedTuple):
    """What some frames look like. All are maps (N, C, h, w)."""

    frames: Tensor
    alpha: Tensor
    """Before any correction."""
    cues: list[Tensor]
    """Colour and the network's features, on a coarse grid."""

    @classmethod
    @torch.no_grad()
    def seen_by(cls, network: MattingNetwork, frames: Tensor, alpha: Tensor) -> "Appearance":
        dtype = next(network.project_mat.parameters()).dtype
        _, f2, f3, f4 = network.backbone(frames.to(dtype))
        return cls.of(frames, alpha, (f2, f3, network.aspp(f4)))

    @classmethod
    def of(cls, frames: Tensor, alpha: Tensor, features: Sequence[Tensor]) -> "Appearance":
        """Take f2, f3 and the ASPP's output. `alpha` may be larger than the frames."""
        height, width = frames.shape[-2:]
        stride = max(_STRIDE, math.sqrt(height * width / _MOST_TOKENS))
        grid = math.ceil(height / stride), math.ceil(width / stride)
        cues = [resize(cue.float(), grid) for cue in (_averaged(frames, grid), *features)]
        return cls(frames.float(), _averaged(alpha, (height, width)), cues)

    def at(self, frames: slice) -> "Appearance":
        return Appearance(self.frames[frames], self.alpha[frames], [c[frames] for c in self.cues])


@torch.no_grad()
def carry(key: Appearance, corrected: Tensor, others: Appearance) -> Tensor:
    """Carry one frame's correction (1, 1, H, W) to N others.

    Returns (N, 3, h, w): the corrected alpha, what was added, and what was taken away.
    """
    corrected = _averaged(corrected, key.frames.shape[-2:])
    change = corrected - key.alpha
    values = torch.cat([corrected, change.clamp(min=0), (-change).clamp(min=0)], dim=1)
    with torch.autocast(values.device.type, enabled=False):
        rough, motion = (
            resize(x, values.shape[-2:]) for x in _attend_to_places(key, values, others)
        )
        known = torch.cat([_pixel_cues(key), values], dim=1).expand(len(motion), -1, -1, -1)
        sources = (_places(motion) + motion).movedim(1, -1)
        aligned = F.grid_sample(known, sources, "nearest", "border", align_corners=False)
        return _attend_to_pixels(aligned, _pixel_cues(others), rough)


def plain_change(carried: Tensor, old: Tensor) -> Tensor:
    """Return what to add to the old alpha, with no learned fusion.

    It stops at the corrected alpha, so that a frame that does not have the mistake is left alone.
    """
    corrected, added, removed = carried.split(1, dim=1)
    return (corrected - old).clamp(-removed, added)


def _attend_to_places(key: Appearance, values: Tensor, others: Appearance) -> tuple[Tensor, Tensor]:
    """Return, on the coarse grid, the values found for each place and how far away they were."""
    grid, places = key.cues[0].shape[-2:], _places(key.cues[0])
    table = torch.cat([_averaged(values, grid), places], dim=1)[0].flatten(1).T
    (keys,) = _vectors(key, key)
    bias = keys.square().sum(1)  # −|q − k|² is 2q·k − |k|², but for a constant.
    blocks = (block for queries in _vectors(others, key) for block in queries.split(1024))
    rows = [torch.addmm(-bias, block, keys.T, alpha=2).softmax(1) @ table for block in blocks]
    found, sources = torch.cat(rows).view(-1, *grid, table.shape[1]).movedim(-1, 1).split(3, 1)
    return found, _median(sources - places)


def _attend_to_pixels(aligned: Tensor, cues: Tensor, rough: Tensor) -> Tensor:
    """`aligned` holds the keyframe's cues and then its values, moved to about the right place."""
    channels, height, width = cues.shape[1:]
    padded = F.pad(aligned, (_RADIUS,) * 4, mode="replicate")
    candidates, distances = [], []
    for y, x in itertools.product(range(2 * _RADIUS + 1), repeat=2):
        shifted = padded[..., y : y + height, x : x + width]
        offset = _OFFSET_WEIGHT * ((y - _RADIUS) ** 2 + (x - _RADIUS) ** 2)
        distances.append((shifted[:, :channels] - cues).square_().sum(1).add_(offset))
        candidates.append(shifted[:, channels:])
    patches = F.avg_pool2d(torch.stack(distances, dim=1), 3, 1, 1, count_include_pad=False)
    weights = F.pad(patches, (0, 0, 0, 0, 0, 1), value=_NO_MATCH).neg_().softmax(1)
    result = torch.zeros_like(rough)
    for candidate, weight in zip([*candidates, rough], weights.split(1, dim=1), strict=True):
        result.addcmul_(candidate, weight)
    return result


def _vectors(frames: Appearance, key: Appearance) -> Tensor:
    """Return (N, places, D), with each cue on the scale that it has in the keyframe."""
    *weights, place_weight = _COARSE_WEIGHTS.values()
    parts = []
    for cue, reference, weight in zip(frames.cues, key.cues, weights, strict=True):
        variance, mean = torch.var_mean(reference, dim=(2, 3), keepdim=True, correction=0)
        parts.append((cue - mean) * (weight / (variance.sum() + 1e-6)).sqrt())
    count, _, height, width = parts[0].shape
    axes = (torch.arange(side, device=parts[0].device) for side in (height, width))
    places = torch.stack(torch.meshgrid(*axes, indexing="ij")) / max(height, width)
    parts.append((place_weight**0.5 * places).expand(count, -1, -1, -1))
    return torch.cat(parts, dim=1).flatten(2).mT


def _pixel_cues(each: Appearance) -> Tensor:
    return torch.cat([_COLOUR_WEIGHT**0.5 * each.frames, _ALPHA_WEIGHT**0.5 * each.alpha], dim=1)


def _places(maps: Tensor) -> Tensor:
    """Return the x and y of each cell's centre, (1, 2, h, w), as `grid_sample` counts them."""
    axes = ((2 * torch.arange(n, device=maps.device) + 1) / n - 1 for n in maps.shape[:-3:-1])
    return torch.stack(torch.meshgrid(*axes, indexing="xy"))[None]


def _averaged(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.adaptive_avg_pool2d(maps.float(), (size[0], size[1]))


def _median(maps: Tensor) -> Tensor:
    """Take it over 3x3 cells, so that one wrong match moves none of its neighbours."""
    cells = F.pad(maps, (1,) * 4, mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return cells.flatten(-2).sort().values[..., 4]
