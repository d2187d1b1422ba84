"""Pairing a student's taps with a teacher's."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from torch import nn

from mattekd.distill.taps import Tap, survey
from mattekd.distill.teachers.opaque import OpaqueTeacher
from mattekd.errors import MattekdError, suggestion
from mattekd.model import MattingNetwork
from mattekd.model.parts import Tappable


class TappedNetwork:
    """A network with its taps."""

    def __init__(self, network: Tappable) -> None:
        self.network = network

    @cached_property
    def taps(self) -> dict[str, Tap]:
        return survey(self.network)

    def require_features(self, wanted: str) -> None:
        if isinstance(self.network, OpaqueTeacher):
            terms = "terms alpha and foreground" if "rgba" in self.taps else "term alpha"
            raise MattekdError(
                f"{self.network.name} has no features, and so no '{wanted}'. It gives only labels "
                f"for --unlabeled, and mattes for the {terms}."
            )

    def tap(self, name: str, owner: str) -> Tap:
        if name not in self.taps:
            self.require_features(name)
            raise MattekdError(
                f"the {owner} has no tap '{name}'.{suggestion(name, self.taps)} "
                "`mattekd taps` lists them."
            )
        return self.taps[name]


class Pair(NamedTuple):
    """Two taps whose outputs should agree."""

    student: str
    teacher: str
    aligned: bool
    """Whether channel i can mean the same on both sides, with no adapter."""


def find_pairs(
    entries: Sequence[str | tuple[str, str]], student: TappedNetwork, teacher: TappedNetwork
) -> list[Pair]:
    """Resolve a term's `taps`."""
    twins = _layout(student.network) == _layout(teacher.network)
    partners: dict[str, str] = {}
    for entry in entries:
        for ours, theirs in _resolve(entry, student, teacher, twins):
            student.tap(ours, "student")
            teacher.tap(theirs, "teacher")
            if partners.setdefault(ours, theirs) != theirs:
                raise MattekdError(f"'{ours}' has two partners. Give each a term of its own.")
    pairs = []
    for ours, theirs in partners.items():
        equally_wide = student.taps[ours].shape[0] == teacher.taps[theirs].shape[0]
        aligned = ours == theirs and equally_wide and (twins or _is_output(ours))
        pairs.append(Pair(ours, theirs, aligned))
    return pairs


def matches(tap: str, pattern: str) -> bool:
    """Match as a shell matches paths: `*` stays within one name, and `**` spans any number."""

    def match(names: list[str], parts: list[str]) -> bool:
        if not parts or not names:
            return not names and not parts
        if parts[0] == "**":
            return match(names, parts[1:]) or match(names[1:], parts) or parts == ["**"]
        return fnmatchcase(names[0], parts[0]) and match(names[1:], parts[1:])

    return match(tap.split("."), pattern.split("."))


def _layout(network: nn.Module) -> list[str]:
    """Networks with the same layout differ at most in their widths and their bits."""
    return [path for path in _convolutions(network) if path.startswith("backbone.")]


def _is_output(tap: str) -> bool:
    return tap in (*MattingNetwork.outputs, "refiner") or tap.startswith("project_")


def _resolve(
    entry: str | tuple[str, str], student: TappedNetwork, teacher: TappedNetwork, twins: bool
) -> list[tuple[str, str]]:
    if isinstance(entry, tuple):
        return [entry]
    if entry == "convolutions":
        teacher.require_features(entry)
        ours, theirs = student.network, teacher.network
        if not (isinstance(ours, MattingNetwork) and isinstance(theirs, MattingNetwork)):
            raise MattekdError("a foundation teacher has no convolutions. Its taps are f1 to f4.")
        if twins:
            both = student.taps.keys() & teacher.taps.keys()
            return [(path, path) for path in _convolutions(ours) if path in both]
        return [pair for pair in _by_role(ours, theirs) if pair[0] in student.taps]
    found = [tap for tap in student.taps if matches(tap, entry)]
    # With nothing in common, the name that is returned is then reported as missing.
    common = [tap for tap in found if tap in teacher.taps] or found or [entry]
    return [(tap, tap) for tap in common]


def _convolutions(network: nn.Module) -> list[str]:
    return [path for path, module in network.named_modules() if isinstance(module, nn.Conv2d)]


def _by_role(student: MattingNetwork, teacher: MattingNetwork) -> Iterator[tuple[str, str]]:
    last_convs = student.backbone.last_convs, teacher.backbone.last_convs
    for ours, theirs in zip(*last_convs, strict=False):
        yield f"backbone.{ours}", f"backbone.{theirs}"
    if not all(last_convs):
        yield from ((feature, feature) for feature in Tappable.aliases)
    paths = _convolutions(student), _convolutions(teacher)
    for block in student.common_blocks:
        inside = ([path for path in side if path.startswith(f"{block}.")] for side in paths)
        yield from zip(*inside, strict=False)  # The fast guided filter has no convolutions.
