"""What a distillation term is, and how a recipe finds one. `builtin.py` has ours."""

import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from typing import ClassVar, TypeVar

from torch import Tensor, nn

from mattekd.config.terms import COMMON_KEYS, TermSpec
from mattekd.config.values import convert
from mattekd.errors import MattekdError, suggestion
from mattekd.model.blocks.layers import FloatConv2d
from mattekd.registry import Registry


@dataclass
class Term(ABC):
    """A way to compare a student's tap with a teacher's. Its fields are its keys in a recipe."""

    default_taps: ClassVar[tuple[str, ...]] = ("convolutions",)
    compares_channels: ClassVar[bool] = True
    """Whether it sets channel against channel, so that unlike taps need an adapter."""
    least_frames: ClassVar[int] = 1
    """It is left out of passes with shorter clips."""

    @abstractmethod
    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Take fp32 clips (B, T, C, H, W) of one height and width, the student's already adapted.

        Return the error at each place, (B, T, any, H, W), to be weighted and averaged; or a scalar.
        """

    def mean_error(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Used when all places count alike. Override it if the mean is cheaper than the map."""
        return self.error(student, teacher).mean()

    def adapter(self, student_channels: int, teacher_channels: int, needed: bool) -> nn.Module:
        """Return the module, trained with the student, that the student's frames go through."""
        if needed:
            return FloatConv2d(student_channels, teacher_channels, 1, bias=False)
        if self.compares_channels and student_channels != teacher_channels:
            raise MattekdError(
                f"{student_channels} channels cannot match {teacher_channels} with no adapter."
            )
        return nn.Identity()


T = TypeVar("T", bound=Term)
TERMS = Registry[type[Term]]("kind")


def register_term(kind: str) -> Callable[[type[T]], type[T]]:
    """Make a subclass of Term a dataclass, and let recipes name it as `kind`."""

    def register(term: type[T]) -> type[T]:
        TERMS[kind] = dataclass(term)
        return term

    return register


def build_term(spec: TermSpec) -> Term:
    term = TERMS[spec.kind]
    hints = typing.get_type_hints(term, include_extras=True)
    known = {option.name: option for option in fields(term) if option.init}
    for key in spec.options:
        if key not in known:
            nearest = suggestion(key, [*known, *COMMON_KEYS])
            raise MattekdError(f"'{key}' is not a key of a {spec.kind} term.{nearest}")
    for key, option in known.items():
        if option.default is option.default_factory is MISSING and key not in spec.options:
            raise MattekdError(f"a {spec.kind} term needs '{key}'.")
    return term(**{key: convert(text, hints[key], key) for key, text in spec.options.items()})
