"""The parts of a network, told apart by the kinds of call that give them a gradient."""

from enum import Enum
from typing import NamedTuple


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

    @classmethod
    def matting(cls, downsample_ratio: float) -> "Call":
        return cls(
            Mode.MATTING if downsample_ratio == 1 else Mode.REFINED_MATTING, downsample_ratio
        )


_MATTING = frozenset({Mode.MATTING, Mode.REFINED_MATTING})
_WHOLE = _MATTING | {Mode.SEGMENTATION}

PARTS: dict[str, frozenset[Mode]] = {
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
    """Return the part that a module or parameter of a MattingNetwork belongs to."""
    return "coarse" if f"{path}.".startswith("decoder.decode4.conv.") else path.partition(".")[0]
