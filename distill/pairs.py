"""Pairing a student's convolutions with a teacher's."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from mattekd.model import MattingNetwork
from mattekd.model.parts import PARTS, Mode, part_of

# Blocks that have the same job and stride in every variant. The binary 1x1 twins have no partner.
_COMMON_BLOCKS = (
    "aspp.aspp1",
    "decoder.decode4.gru.ih",
    "decoder.decode4.gru.hh",
    *(f"decoder.decode{n}.{block}" for n in (3, 2, 1) for block in ("conv", "gru.ih", "gru.hh")),
    "decoder.decode0.conv",
    "refiner.conv",
)


@dataclass(frozen=True)
class Pair:
    """Two convolutions, by module path, whose outputs should agree."""

    student: str
    teacher: str
    student_channels: int
    teacher_channels: int
    adapted: bool
    """Whether the student's output goes through a learned 1x1 convolution first."""

    def belongs_to(self, mode: Mode) -> bool:
        return mode in PARTS[part_of(self.student)]

    def __str__(self) -> str:
        adapter = f"adapter {self.student_channels} → {self.teacher_channels}"
        return f"{self.student} ← {self.teacher}" + (f" ({adapter})" if self.adapted else "")


def find_pairs(student: MattingNetwork, teacher: MattingNetwork) -> list[Pair]:
    """Pair one architecture layer with layer, and different ones by role and stride."""
    ours, theirs = convolutions(student), convolutions(teacher)
    adapted = student.variant != teacher.variant
    paths = _by_role(student, teacher) if adapted else ((p, p) for p in ours if p in theirs)
    return [Pair(s, t, ours[s].out_channels, theirs[t].out_channels, adapted) for s, t in paths]


def convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Return the float and the binary convolutions by path."""
    return {path: m for path, m in network.named_modules() if isinstance(m, nn.Conv2d)}


def _by_role(student: MattingNetwork, teacher: MattingNetwork) -> Iterator[tuple[str, str]]:
    for ours, theirs in zip(student.backbone.last_convs, teacher.backbone.last_convs, strict=True):
        yield f"backbone.{ours}", f"backbone.{theirs}"
    for block in _COMMON_BLOCKS:
        inside = (
            [p for p in convolutions(n) if p.startswith(f"{block}.")] for n in (student, teacher)
        )
        yield from zip(*inside, strict=False)  # The fast guided filter has no convolutions.
