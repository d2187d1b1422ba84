"""The footage that the report is made on."""

import logging
from pathlib import Path
from typing import NamedTuple

from mattekd.dataset.sets.unlabeled import Footage as UnlabelledFootage
from mattekd.dataset.sources.pieces import hold_out_footage
from mattekd.errors import MattekdError, blaming
from mattekd.evaluation.comparison import Limits
from mattekd.evaluation.comparison.selection import Selection, open_footage
from mattekd.media.images import Size

log = logging.getLogger(__name__)

_REPORT_SHARE = 0.05
"""Of --minutes."""
_FEWEST_REPORT_FRAMES = 8
COST_OF_REPORTING = 3
"""For a frame, in frames of the teacher's own time."""


class HeldOutFiles(NamedTuple):
    """What the report is made on."""

    paths: list[Path]
    lengths: list[int]
    size: Size
    """The commonest, at which speeds are measured."""
    has_smaller: bool


def hold_out(folder: Path) -> HeldOutFiles:
    with blaming("--footage: "):
        clips = UnlabelledFootage(folder, 1).clips
    valid, pieces = hold_out_footage(clips)
    if not pieces:
        raise MattekdError(
            f"--footage: {folder} has too little to hold any out. Give at least one video of 8 "
            "frames, or three photographs."
        )
    if set(valid) & set(pieces):
        log.warning("There are so few files that the report repeats some of the validation's.")
    paths = [clips.file(piece.clip) for piece in pieces]
    opened = Selection(*open_footage(paths, None, "photos"), Limits())
    size = opened.commonest_size
    has_smaller = any(max(clip.size) < max(size) for clip in opened.clips)
    return HeldOutFiles(paths, [len(piece.numbers) for piece in pieces], size, has_smaller)


def report_limits(held_out: HeldOutFiles, frames_in_all: float) -> tuple[Limits, int]:
    """Return how much of the held-out footage there is time to score, and its frames."""
    affordable = _REPORT_SHARE * frames_in_all / COST_OF_REPORTING
    clips = [length for length in held_out.lengths if length > 1]
    stills = min(len(held_out.lengths) - len(clips), max(round(affordable / 4), 4))
    length = max(round((affordable - stills) / max(len(clips), 1)), _FEWEST_REPORT_FRAMES)
    length = min(length, max(held_out.lengths))
    frames = stills + sum(min(length, each) for each in clips)
    return Limits(frames=length, photographs=stills), frames
