"""A user's module as a teacher."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from mattekd.distill.teachers.opaque import Mattes, OpaqueTeacher
from mattekd.errors import MattekdError
from mattekd.model.parts import Call
from mattekd.registry import Registry

_Builder = TypeVar("_Builder", bound=Callable[[], nn.Module])
TEACHERS = Registry[Callable[[], nn.Module]]("teacher")


def register_teacher(name: str) -> Callable[[_Builder], _Builder]:
    """Let `--teacher-checkpoint` name the decorated module class, or a function that returns one.

    It is called with no arguments, and loads its own weights. The module takes fp32 clips
    (B, T, 3, H, W) of RGB in [0, 1]. It returns their alpha (B, T, 1, H, W) in [0, 1], or a
    sequence that starts with their foreground and their alpha.
    """

    def register(build: _Builder) -> _Builder:
        TEACHERS[name] = build
        return build

    return register


class PluggedTeacher(OpaqueTeacher):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(f"the teacher '{name}'", device)
        module = TEACHERS[name]()
        if not isinstance(module, nn.Module):
            raise MattekdError(f"'{name}' must be an nn.Module, not a {type(module).__name__}.")
        self.module = module.to(device)

    def matte(self, src: Tensor, call: Call) -> Mattes:
        match self.module(src.clone()):  # It may normalise in place, and the student comes next.
            case Tensor() as pha:
                return Mattes(None, pha)
            case [Tensor() as fgr, Tensor() as pha, *_]:
                return Mattes(fgr, pha)
        raise MattekdError(f"The result of {self.name} must be `alpha` or `foreground, alpha`.")
