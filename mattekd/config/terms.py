"""A distillation term as a recipe describes it. Reading one needs no torch."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from mattekd.config.values import convert, words
from mattekd.errors import MattekdError, blaming, suggestion

PASS_FAMILIES = {
    "matting": ("lr", "hr"),
    "segmentation": ("seg_video", "seg_image"),
    "unlabeled": ("unlabeled",),
}
_PASSES = {name: (name,) for names in PASS_FAMILIES.values() for name in names} | PASS_FAMILIES
COMMON_KEYS = ("kind", "teacher", "taps", "passes", "weight", "schedule", "edge_weight", "adapter")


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


def parse_terms(described: Mapping[str, Any]) -> list[TermSpec]:
    """Check the `distill_terms` of a recipe, whose single values are all text."""
    terms = []
    for name, keys in described.items():
        with blaming(f"Distillation term '{name}': "):
            terms.append(_parse_term(name, keys))
    return terms


def _parse_term(name: str, described: Any) -> TermSpec:
    if not re.fullmatch(r"[\w-]+", name):
        raise MattekdError("a name has only letters, digits, _ and -.")
    if not isinstance(described, Mapping | None):
        raise MattekdError("it must hold lines of `key: value`, such as `weight: 1`.")
    keys = {key.replace("-", "_"): value for key, value in (described or {}).items()}
    readers = {
        "kind": lambda value: convert(value, str, "kind"),
        "teacher": lambda value: convert(value, str, "teacher"),
        "adapter": lambda value: convert(value, bool, "adapter"),
        "weight": lambda value: _amount(value, "weight"),
        "edge_weight": lambda value: _amount(value, "edge_weight"),
        "taps": _taps,
        "passes": _passes,
        "schedule": _schedule,
    }
    common: dict[str, Any] = {"kind": name}
    common |= {key: read(keys.pop(key)) for key, read in readers.items() if key in keys}
    return TermSpec(name, **common, options=keys)


def _amount(value: Any, key: str) -> float:
    number = convert(value, float, key)
    if not 0 <= number < math.inf:
        raise MattekdError(f"{key} must be at least 0, not {value}.")
    return number


def _items(value: Any, key: str) -> list[Any]:
    if not value:
        raise MattekdError(f"{key} is empty. Leave it out for the default.")
    if isinstance(value, str):
        return words(value)
    return value if isinstance(value, list) else [value]


def _taps(value: Any) -> tuple[str | tuple[str, str], ...]:
    taps: list[str | tuple[str, str]] = []
    for item in _items(value, "taps"):
        if isinstance(item, Mapping):
            taps += [(ours, convert(tap, str, f"taps: {ours}")) for ours, tap in item.items()]
        else:
            taps.append(convert(item, str, "each of taps"))
    return tuple(taps)


def _passes(value: Any) -> frozenset[str]:
    words = [convert(item, str, "each of passes") for item in _items(value, "passes")]
    for word in words:
        if word not in _PASSES:
            known = ", ".join(_PASSES)
            raise MattekdError(f"passes: '{word}' is none of {known}.{suggestion(word, _PASSES)}")
    return frozenset(name for word in words for name in _PASSES[word])


def _schedule(value: Any) -> tuple[tuple[float, float], ...]:
    if not (isinstance(value, Mapping) and value):
        raise MattekdError("schedule maps shares of the run to factors, as in {0: 1, 0.8: 0}.")
    points = sorted((_amount(k, "schedule"), _amount(v, "schedule")) for k, v in value.items())
    if points[-1][0] > 1 or len({share for share, _ in points}) < len(points):
        raise MattekdError("the keys of schedule are distinct shares of the run, from 0 to 1.")
    return tuple(points)
