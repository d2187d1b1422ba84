"""The kinds of teacher: how each is recognised and loaded, and what it can teach."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mattekd.distill.teachers.foundation import Foundation, fetch_foundation, is_foundation
from mattekd.model import load_network
from mattekd.model.parts import Tappable
from mattekd.paths import user_path
from mattekd.registry import Registry


@dataclass(frozen=True)
class TeacherKind:
    recognise: Callable[[Path], bool]
    load: Callable[[Path], Tappable]
    default_terms: str
    """The shipped recipe whose terms a bare --distill takes."""
    can_label: bool
    """Whether it gives mattes, which can be the labels of unlabelled footage."""
    fetch: Callable[[str], Path] = user_path
    """Returns where it lies on this node, after downloading it if need be."""


TEACHER_KINDS = Registry[TeacherKind]("kind of teacher")
TEACHER_KINDS["matting"] = TeacherKind(
    lambda path: True, load_network, "recipes/distill/matting.yaml", can_label=True
)
TEACHER_KINDS["foundation"] = TeacherKind(
    is_foundation, Foundation, "recipes/distill/foundation.yaml", False, fetch_foundation
)


def kind_of_teacher(location: str | Path) -> str:
    """Return the last kind registered that recognises a path."""
    path = user_path(location)
    return next(name for name, kind in reversed(TEACHER_KINDS.items()) if kind.recognise(path))
