"""The parts of a network, told apart by the kinds of call that give them a gradient."""

from enum import Enum


class Mode(Enum):
    """A kind of call."""

    MATTING = "matting"
    REFINED_MATTING = "refined matting"
    SEGMENTATION = "segmentation"

    @classmethod
    def of(cls, downsample_ratio: float, segmentation_pass: bool) -> "Mode":
        if segmentation_pass:
            return cls.SEGMENTATION
        return cls.MATTING if downsample_ratio == 1 else cls.REFINED_MATTING


_MATTING = frozenset({Mode.MATTING, Mode.REFINED_MATTING})

PARTS: dict[str, frozenset[Mode]] = {
    "backbone": frozenset(Mode),
    "aspp": frozenset(Mode),
    "decoder": frozenset(Mode),
    # A segmentation pass runs the next two for the binary decoder's mask, which has no gradient.
    "coarse": _MATTING,
    "project_mat": _MATTING,
    "project_seg": frozenset({Mode.SEGMENTATION}),
    "refiner": frozenset({Mode.REFINED_MATTING}),
}


def part_of(path: str) -> str:
    """Return the part that a module or parameter of a MattingNetwork belongs to."""
    return "coarse" if path.startswith("decoder.decode4.conv.") else path.partition(".")[0]
