"""Looking at distillation: how alike a pair's features are, and pictures of both sides."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mattekd.distill.distiller import Distiller
from mattekd.distill.pairs import Link
from mattekd.model import Prediction

_PLACES = 2048
_TILE = 96
_PICTURED_PAIRS = 16


@torch.no_grad()
def similarities(distiller: Distiller, links: Sequence[Link]) -> dict[str, Tensor]:
    features = distiller.features()
    return {link.name: similarity(*distiller.both_sides(link, *features)) for link in links}


@torch.no_grad()
def pictures(distiller: Distiller, links: Sequence[Link]) -> dict[str, Tensor]:
    """Show, for each term, the student's features above the teacher's."""
    features, by_term = distiller.features(), dict[str, list[tuple[Tensor, Tensor]]]()
    for link in links:
        by_term.setdefault(link.spec.name, []).append(distiller.both_sides(link, *features))
    return {term: side_by_side(pairs) for term, pairs in by_term.items()}


@torch.no_grad()
def one_above_the_other(ours: Prediction, theirs: Prediction) -> Tensor | None:
    """Return both mattes or both masks, if both networks give the same kind."""
    for image, shown in (("pha", torch.clone), ("seg", torch.sigmoid)):
        both = [getattr(ours, image), getattr(theirs, image)]
        if all(clips is not None for clips in both):
            return shown(torch.stack(both).flatten(1, 2))
    return None


@torch.no_grad()
def similarity(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the linear CKA (Kornblith et al., 2019) of two clips of one size, from 0 to 1.

    It needs no adapter, so it shows what the student itself has learned.
    """

    def centred(clips: Tensor) -> Tensor:
        rows = clips.movedim(2, -1).flatten(0, -2)
        rows = rows[:: math.ceil(len(rows) / _PLACES) | 1].float()  # Odd, to visit every column.
        rows = rows - rows.mean(0)
        return rows / rows.norm().clamp(min=1e-12)

    with torch.autocast(student.device.type, enabled=False):
        x, y = centred(student), centred(teacher)
        return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()).clamp(min=1e-12)


@torch.no_grad()
def side_by_side(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Return (2, pairs, 1, h, w): students above teachers, as first principal components."""
    columns = []
    for pair in pairs[:: math.ceil(len(pairs) / _PICTURED_PAIRS)]:
        with torch.autocast(pair[0].device.type, enabled=False):
            ours, theirs = (_main_component(clips[0, -1].float()) for clips in pair)
        ours = torch.where((ours * theirs).sum() < 0, -ours, ours)  # Its sign is arbitrary.
        columns.append((0.5 + torch.cat([ours, theirs]) / 4).clamp(0, 1))
    return torch.stack(columns, dim=1)


def _main_component(frame: Tensor) -> Tensor:
    centred = frame.flatten(1) - frame.flatten(1).mean(1, keepdim=True)
    component = centred[centred.square().sum(1).argmax()]
    for _ in range(8):  # Power iteration, which unlike an SVD survives a NaN.
        component = F.normalize(centred @ component @ centred, dim=0)
    picture = (component * len(component) ** 0.5).view(1, 1, *frame.shape[1:])
    return F.interpolate(picture, (_TILE, _TILE))
