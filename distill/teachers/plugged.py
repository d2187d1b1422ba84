"""A user's module as a teacher."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mattekd.distill.teachers.opaque import Mattes, OpaqueTeacher
from mattekd.errors import MattekdError
from mattekd.model.parts import Call
from mattekd.model.plugged import Builder, built
from mattekd.registry import Registry

TEACHERS = Registry[Callable[[], nn.Module]]("teacher")


def register_teacher(name: str) -> Callable[[Builder], Builder]:
    """Let `--teacher-checkpoint` name the decorated module class, or a function that returns one.

    It is called with no arguments, and loads its own weights. The module takes fp32 clips
    (B, T, 3, H, W) of RGB in [0, 1]. It returns their alpha (B, T, 1, H, W) in [0, 1], or a
    sequence that starts with their foreground and their alpha. Its layers are taps, by their paths.
    """

    def register(build: Builder) -> Builder:
        TEACHERS[name] = build
        return build

    return register


class PluggedTeacher(OpaqueTeacher):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(f"the teacher '{name}'", device)
        self.module = built(name, TEACHERS[name]).to(device)

    @property
    def root(self) -> nn.Module:
        return self.module

    def matte(self, src: Tensor, call: Call) -> Mattes:
        self.seen_size = src.shape[-2:]
        match self.module(src.clone()):  # It may normalise in place, and the student comes next.
            case Tensor() as pha:
                return Mattes(None, pha)
            case [Tensor() as fgr, Tensor() as pha, *_]:
                return Mattes(fgr, pha)
        raise MattekdError(f"The result of {self.name} must be `alpha` or `foreground, alpha`.")
