"""The kinds of teacher: how each is recognised and loaded, and what it can teach."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from mattekd.config.sections.distillation import DistillationSettings
from mattekd.distill.teachers.foundation import Foundation, fetch_foundation, is_foundation
from mattekd.distill.teachers.onnx import load_onnx
from mattekd.distill.teachers.plugged import TEACHERS, PluggedTeacher
from mattekd.errors import MattekdError, suggestion
from mattekd.model import load_network
from mattekd.model.blocks.refiners import DeepGuidedFilter, FastGuidedFilter
from mattekd.model.parts import Tappable
from mattekd.model.quantize import bake
from mattekd.paths import user_path
from mattekd.registry import Registry


@dataclass(frozen=True)
class TeacherKind:
    recognise: Callable[[Path], bool]
    load: Callable[[Path, DistillationSettings, torch.device], Tappable]
    can_label: bool = True
    """Whether it gives mattes, which can be the labels of unlabelled footage."""
    fetch: Callable[[str], Path] = user_path
    """Returns where it lies on this node, after downloading it if need be."""


def _load_weights(path: Path, *_: object) -> Tappable:
    if not (path.suffix or path.parent.name or path.exists()):
        raise MattekdError(
            f"{path} is not a file, nor a teacher that a --plugin registers."
            + suggestion(str(path), TEACHERS)
        )
    network = load_network(path)
    if isinstance(network.refiner, DeepGuidedFilter) and network.refiner.is_untrained():
        network.refiner = FastGuidedFilter()  # As in `mattekd infer`.
    bake(network)
    return network


TEACHER_KINDS = Registry[TeacherKind]("kind of teacher")
TEACHER_KINDS["matting"] = TeacherKind(recognise=lambda path: True, load=_load_weights)
TEACHER_KINDS["foundation"] = TeacherKind(
    recognise=is_foundation,
    load=lambda path, *_: Foundation(path),
    can_label=False,
    fetch=fetch_foundation,
)
TEACHER_KINDS["onnx"] = TeacherKind(
    recognise=lambda path: path.suffix.lower() == ".onnx", load=load_onnx
)
TEACHER_KINDS["plugin"] = TeacherKind(
    recognise=lambda path: str(path) in TEACHERS,
    load=lambda path, _, device: PluggedTeacher(str(path), device).try_out(),
)


def kind_of_teacher(location: str | Path) -> str:
    """Return the last kind registered that recognises a path."""
    path = user_path(location)
    return next(name for name, kind in reversed(TEACHER_KINDS.items()) if kind.recognise(path))
