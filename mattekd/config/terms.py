"""A distillation term as a recipe describes it. Reading one needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from mattekd.config.values import Amount, Name, Several, convert
from mattekd.errors import MattekdError, blaming

PASS_FAMILIES = {
    "matting": ("lr", "hr"),
    "segmentation": ("seg_video", "seg_image"),
    "unlabeled": ("unlabeled",),
}
_PASSES = {name: (name,) for names in PASS_FAMILIES.values() for name in names} | PASS_FAMILIES


@dataclass(frozen=True)
class TermSpec:
    name: str
    kind: str
    teacher: str | None = None
    taps: tuple[str | tuple[str, str], ...] = ()
    """Patterns, or a student's tap with a teacher's. With none, the kind's own."""
    passes: frozenset[str] | None = None
    weight: float = 1
    schedule: tuple[tuple[float, float], ...] = ((0, 1),)
    """Factors on the weight at shares of the horizon, joined by straight lines."""
    edge_weight: float = 0
    skip_mistakes: bool = False
    adapter: bool | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """The kind's own, still as text."""

    def weight_at(self, share: float) -> float:
        points = ((-math.inf, self.schedule[0][1]), *self.schedule)
        for (start, before), (end, after) in pairwise(points):
            if share < end:
                left = (end - share) / (end - start)
                return self.weight * (after + left * (before - after))
        return self.weight * self.schedule[-1][1]


def _pairs(taps: tuple[str | dict[str, str], ...]) -> tuple[str | tuple[str, str], ...]:
    return tuple(one for tap in taps for one in ([tap] if isinstance(tap, str) else tap.items()))


def _members(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(member for name in names for member in _PASSES[name])


def _points(schedule: dict[Any, float]) -> tuple[tuple[float, float], ...]:
    points = {convert(share, Amount, "schedule"): factor for share, factor in schedule.items()}
    if max(points) > 1 or len(points) < len(schedule):
        raise MattekdError("the keys of schedule are distinct shares of the run, from 0 to 1.")
    return tuple(sorted(points.items()))


COMMON_KEYS = {
    "kind": str,
    "teacher": str,
    "taps": Annotated[Several[str | dict[str, str]], AfterValidator(_pairs)],
    "passes": Annotated[Several[Literal[*_PASSES]], AfterValidator(_members)],  # type: ignore[valid-type]
    "weight": Amount,
    "schedule": Annotated[dict[Any, Amount], Field(min_length=1), AfterValidator(_points)],
    "edge_weight": Amount,
    "skip_mistakes": bool,
    "adapter": bool,
}


def parse_terms(described: Mapping[str, Any]) -> list[TermSpec]:
    """Check the `distill_terms` of a recipe."""
    terms = []
    for name, given in described.items():
        where = f"Distillation term '{convert(name, Name, 'The name of a term')}'"
        keys = convert(given or {}, dict[str, Any], where)
        keys = {"kind": name} | {key.replace("-", "_"): value for key, value in keys.items()}
        with blaming(f"{where}: "):
            common = {k: convert(keys.pop(k), t, k) for k, t in COMMON_KEYS.items() if k in keys}
        terms.append(TermSpec(name, **common, options=keys))
    return terms
