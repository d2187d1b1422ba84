"""Pairing a student's taps with a teacher's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from mattekd.config.terms import TermSpec
from mattekd.distill.survey import TappedNetwork
from mattekd.distill.taps import OUTPUT, root_of
from mattekd.distill.terms import builtin  # noqa: F401  (It registers the terms.)
from mattekd.distill.terms.base import Term, build_term
from mattekd.errors import MattekdError, blaming, listing
from mattekd.model import MattingNetwork
from mattekd.model.parts import PREDICTED, Mode, Tappable, matches


class Pair(NamedTuple):
    """Two taps whose outputs should agree."""

    student: str
    teacher: str
    channels: tuple[int, int]
    aligned: bool
    """Whether channel i can mean the same on both sides, with no adapter."""


@dataclass(frozen=True, eq=False)
class Link:
    """One pair of one term."""

    spec: TermSpec
    term: Term
    teacher: str
    pair: Pair
    kept: Tensor | None = None
    """The teacher's channels that the student's stand for, if it has inherited fewer."""

    @property
    def name(self) -> str:
        return f"{self.spec.name}/{self.pair.student}"

    @property
    def key(self) -> str:
        """The name of its adapter, in which a module allows no dots."""
        return f"{self.spec.name}:{self.pair.student}:{self.pair.teacher}".replace(".", "/")

    @property
    def teacher_taps(self) -> tuple[str, ...]:
        return (self.pair.teacher, "pha") if self.spec.skip_mistakes else (self.pair.teacher,)

    def make_adapter(self) -> nn.Module:
        ours, theirs = self.pair.channels
        needed = self.spec.adapter
        if needed is None:
            needed = self.term.compares_channels and not self.pair.aligned and self.kept is None
        with blaming(f"Distillation term '{self.spec.name}': "):
            return self.term.adapter(ours, theirs if self.kept is None else len(self.kept), needed)


def find_links(
    spec: TermSpec, student: TappedNetwork, teachers: Mapping[str, TappedNetwork]
) -> list[Link]:
    """Return a term's links. One that names no teacher learns from the first."""
    with blaming(f"Distillation term '{spec.name}': "):
        name, term = spec.teacher or next(iter(teachers)), build_term(spec)
        if name not in teachers:
            raise MattekdError(f"the teachers are {listing(teachers)}, not '{name}'.")
        if spec.skip_mistakes and "pha" not in teachers[name].taps:
            raise MattekdError(f"skip_mistakes needs the matte of '{name}', which gives none.")
        pairs = find_pairs(spec.taps or term.default_taps, student, teachers[name])
    return [Link(spec, term, name, pair) for pair in pairs]


def find_pairs(
    entries: Sequence[str | tuple[str, str]], student: TappedNetwork, teacher: TappedNetwork
) -> list[Pair]:
    """Resolve a term's `taps`."""
    twins, pairs = _are_twins(student, teacher), dict[str, Pair]()
    for entry in entries:
        for ours, theirs in _resolve(entry, student, teacher, twins):
            widths = student.channels(ours, "student"), teacher.channels(theirs, "teacher")
            same_meaning = twins or _is_output(student.network, ours)
            pair = Pair(
                ours, theirs, widths, ours == theirs and len({*widths}) == 1 and same_meaning
            )
            if pairs.setdefault(ours, pair) != pair:
                raise MattekdError(f"'{ours}' has two partners. Give each a term of its own.")
    return list(pairs.values())


def _are_twins(student: TappedNetwork, teacher: TappedNetwork) -> bool:
    """Twins have the same convolutions. Those of our own networks may differ in width."""
    sides = student, teacher
    if all(isinstance(side.network, MattingNetwork) for side in sides):
        ours, theirs = ([p for p in _convolutions(s) if p.startswith("backbone.")] for s in sides)
        return ours == theirs
    shapes = [{path: side.taps[path] for path in _convolutions(side)} for side in sides]
    return bool(shapes[0]) and shapes[0] == shapes[1]


def _is_output(network: nn.Module, tap: str) -> bool:
    if isinstance(network, MattingNetwork) and (tap == "refiner" or tap.startswith("project_")):
        return True
    return tap in PREDICTED if isinstance(network, Tappable) else tap == OUTPUT


def _resolve(
    entry: str | tuple[str, str], student: TappedNetwork, teacher: TappedNetwork, twins: bool
) -> list[tuple[str, str]]:
    if isinstance(entry, tuple):
        return [entry]
    if entry == "convolutions":
        teacher.require_features(entry)
        for owner, side in (("student", student), ("teacher", teacher)):
            if not layers_to_pair(side):
                raise MattekdError(
                    f"the {owner} has no convolutions to pair. Its taps are {listing(side.names)}."
                )
        if twins:
            return [(path, path) for path in _convolutions(student) if path in teacher.taps]
        return list(_by_role(student, teacher)) or _by_stage(student, teacher)
    if entry in Tappable.aliases:
        return [(_feature(student, entry), _feature(teacher, entry))]
    found = [tap for tap in student.names if matches(tap, entry)]
    # With nothing in common, the name that is returned is then reported as missing.
    common = [tap for tap in found if tap in teacher.taps] or found or [entry]
    return [(tap, tap) for tap in common]


def _feature(side: TappedNetwork, name: str) -> str:
    """Of a user's module, f1 to f4 end its first stages that are nearest to strides 2 to 16."""
    if name in side.taps or root_of(side.network) is side.network or not layers_to_pair(side):
        return name
    stages = _stages(side, side.size)
    return stages[min(stages, key=lambda stage: abs(stage[0] + int(name[1])))]


def _convolutions(side: TappedNetwork, kinds: Any = nn.Conv2d | nn.Conv3d) -> list[str]:
    """Return those that run."""
    modules = ((path or OUTPUT, module) for path, module in root_of(side.network).named_modules())
    return [path for path, each in modules if isinstance(each, kinds) and path in side.taps]


def layers_to_pair(side: TappedNetwork) -> list[str]:
    """Return, as they run, the convolutions and, where tokens have places, the LayerNorms."""
    network, found = side.network, set(_convolutions(side))
    if isinstance(network, Tappable):
        found |= {path for path in _convolutions(side, nn.LayerNorm) if side.taps[path][2] > 1}
        # Neither a matte is a feature, nor what runs in only some of the passes.
        found = {path for path in found if side.taps[path][0] > 4} or found
        always = {Mode.MATTING, Mode.SEGMENTATION}
        found = {path for path in found if always <= network.modes_of(path)}
    return [path for path in side.taps if path in found]


def _by_role(student: TappedNetwork, teacher: TappedNetwork) -> Iterator[tuple[str, str]]:
    """Our own networks say which of their convolutions do the same job."""
    first, second = student.network, teacher.network
    if not (isinstance(first, MattingNetwork) and isinstance(second, MattingNetwork)):
        return
    last_convs = first.backbone.last_convs, second.backbone.last_convs
    for ours, theirs in zip(*last_convs, strict=False):
        yield f"backbone.{ours}", f"backbone.{theirs}"
    if not all(last_convs):
        yield from ((feature, feature) for feature in Tappable.aliases)
    paths = _convolutions(student), _convolutions(teacher)
    for block in first.common_blocks:
        inside = ([path for path in side if path.startswith(f"{block}.")] for side in paths)
        yield from zip(*inside, strict=False)  # The fast guided filter has no convolutions.


def _by_stage(student: TappedNetwork, teacher: TappedNetwork) -> list[tuple[str, str]]:
    """Pair the last layers of each size of map: on the way down, and on the way up again."""
    unit = max(student.taps[path][1] for path in layers_to_pair(student))
    ours, theirs = _stages(student, unit), _stages(teacher, unit)
    if isinstance(student.network, Tappable) and 1 in (len(ours), len(theirs)):
        sides = _way_down(student, ours), _way_down(teacher, theirs)
        count = min(*map(len, sides), 4)
        spread = ([side[len(side) * n // count - 1] for n in range(1, count + 1)] for side in sides)
        return list(zip(*spread, strict=True))
    pairs = [(path, theirs[stage]) for stage, path in ours.items() if stage in theirs]
    return pairs or [([*ours.values()][-1], [*theirs.values()][-1])]


def _way_down(side: TappedNetwork, stages: Mapping[tuple[int, bool], str]) -> list[str]:
    """A plain transformer has maps of one size, so its depth stands for its stages."""
    down = [path for (_, is_up), path in stages.items() if not is_up]
    return down if len(stages) > 1 else layers_to_pair(side)


def _stages(side: TappedNetwork, unit: int) -> dict[tuple[int, bool], str]:
    """Key a stage by log2 of its height in `unit`s, and by whether it follows the smallest."""
    paths = layers_to_pair(side)
    # A squeeze-and-excitation's maps of one place are no stage.
    paths = [path for path in paths if side.taps[path][1:] != (1, 1)] or paths
    sizes = [round(math.log2(side.taps[path][1] / unit)) for path in paths]
    bottom = max(n for n, size in enumerate(sizes) if size == min(sizes))
    return {(sizes[n], n > bottom): path for n, path in enumerate(paths)}
