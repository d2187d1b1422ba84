"""How a network is called and read, and which of its parts each kind of call trains."""

from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from mattekd.model.blocks.ops import rescale

Aliases = Mapping[str, tuple[str, Callable[[Any], Tensor | None]]]
STAGES = ("backbone", "aspp", *(f"decoder.decode{n}" for n in (4, 3, 2, 1, 0)))
"""Those of our networks, in the order in which they run."""


class Mode(Enum):
    """A kind of call."""

    MATTING = "matting"
    REFINED_MATTING = "refined matting"
    SEGMENTATION = "segmentation"
    BACKBONE = "backbone"


class Call(NamedTuple):
    """How a network is run on a batch."""

    mode: Mode
    downsample_ratio: float = 1
    rec: tuple[Tensor, ...] = ()
    """The states that the call before returned, if this one carries on its clips."""
    last_stage: str | None = None
    """One of `STAGES` to stop after. Then there are no images, and the states of those that ran."""

    @classmethod
    def matting(cls, downsample_ratio: float) -> "Call":
        mode = Mode.MATTING if downsample_ratio == 1 else Mode.REFINED_MATTING
        return cls(mode, downsample_ratio)


class Prediction(NamedTuple):
    """All that one call predicts. Images have the input's leading dimensions and dtype.

    Those that the kind of call does not give are None. The caller knows which, and so they are
    typed `Tensor | Any`, which asks for no check.
    """

    rec: list[Tensor]
    """The last frame's states. Ours are four, (B, C, h, w) at strides 2, 4, 8 and 16."""
    fgr: Tensor | Any = None
    pha: Tensor | Any = None
    seg: Tensor | Any = None
    """Logits; a segmentation pass gives these in place of the other images."""
    coarse_fgr: Tensor | None = None
    coarse_pha: Tensor | None = None
    """At stride 16, from `bimobilenet` only."""


def _nth(number: int, features: list[Tensor]) -> Tensor:
    return features[number - 1]  # A compiler cannot follow `itemgetter`.


def _rgba(prediction: Prediction) -> Tensor | None:
    return None if prediction.pha is None else torch.cat([prediction.fgr, prediction.pha], dim=-3)


PREDICTED: Aliases = {
    "pha": ("prediction", lambda prediction: prediction.pha),
    "rgba": ("prediction", _rgba),
    "seg": ("prediction", lambda prediction: prediction.seg),
}


class Tappable(nn.Module):
    """A network that distillation can read. By itself it has a `backbone` and nothing else."""

    aliases: ClassVar[Aliases] = {f"f{n}": ("backbone", partial(_nth, n)) for n in (1, 2, 3, 4)}
    """Taps that are a piece of a module's output: its path, and what picks the piece."""
    seen_size: Sequence[int] | None = None
    """The height and width that a user's module was last given. They tell its tokens' places."""

    def __init__(self) -> None:
        super().__init__()
        self.prediction = nn.Identity()
        """A `Prediction` goes through it, so that a hook can read that as it does any layer."""

    @property
    def root(self) -> nn.Module:
        """The module whose layers are taps, by their paths."""
        return self

    def tap_names(self, layers: list[str]) -> list[str]:
        """Return the taps, given the paths of the layers that can be hooked."""
        return [*self.aliases, *layers]

    def modes_of(self, tap: str) -> frozenset[Mode]:
        """Return the kinds of call that give a tap a gradient."""
        if tap not in PREDICTED:
            return frozenset(Mode)
        return PARTS["project_seg" if tap == "seg" else "project_mat"]

    def last_stage(self, taps: Collection[str]) -> str | None:
        """Return the stage after which all these taps have run, if the network can stop there."""
        return None

    def run(self, src: Tensor, call: Call) -> Prediction:
        """Run on clips."""
        frames = src.flatten(0, 1)
        if call.downsample_ratio != 1:
            frames = rescale(frames, call.downsample_ratio)
        self.get_submodule("backbone")(frames.to(next(self.parameters()).dtype))
        return Prediction([])


_MATTING = frozenset({Mode.MATTING, Mode.REFINED_MATTING})
_WHOLE = _MATTING | {Mode.SEGMENTATION}

PARTS: dict[str, frozenset[Mode]] = {
    "net": frozenset(Mode),  # A user's whole module.
    "backbone": frozenset(Mode),
    "aspp": _WHOLE,
    "decoder": _WHOLE,
    # A segmentation pass runs the next two for the binary decoder's mask, which has no gradient.
    "coarse": _MATTING,
    "project_mat": _MATTING,
    "project_seg": frozenset({Mode.SEGMENTATION}),
    "refiner": frozenset({Mode.REFINED_MATTING}),
}


def part_of(path: str) -> str:
    """Return the part that a module or parameter of a network belongs to."""
    return "coarse" if f"{path}.".startswith("decoder.decode4.conv.") else path.partition(".")[0]


def matches(tap: str, pattern: str) -> bool:
    """Match as a shell matches paths: `*` stays within one name, and `**` spans any number."""

    def match(names: list[str], parts: list[str]) -> bool:
        if not parts or not names:
            return not names and not parts
        if parts[0] == "**":
            return match(names, parts[1:]) or match(names[1:], parts) or parts == ["**"]
        return fnmatchcase(names[0], parts[0]) and match(names[1:], parts[1:])

    return match(tap.split("."), pattern.split("."))
