"""What the plan and the report need to know of the footage."""

import logging
from pathlib import Path
from typing import NamedTuple

from mattekd.dataset.sources.pieces import frames_in, hold_out_footage, scored
from mattekd.dataset.sources.split import Held, Split
from mattekd.errors import MattekdError, blaming
from mattekd.media.footage import Footage, Piece
from mattekd.media.images import Size
from mattekd.ratios import default_ratio, scaled

log = logging.getLogger(__name__)

_REPORT_SHARE = 0.05
"""Of --minutes."""
COST_OF_REPORTING = 3
"""For a frame, in frames of the teacher's own time."""


class HeldOutFiles(NamedTuple):
    footage: Footage
    held: list[Held]

    @property
    def size(self) -> Size:
        """The commonest of all the footage, as far as a teacher sees it. Speeds are taken at it."""
        size = self.footage.commonest_size()
        return scaled(size, default_ratio(size))

    @property
    def has_smaller(self) -> bool:
        return min(max(self.footage.size(each.clip)) for each in self.held) < max(self.size)

    @property
    def frames_to_validate(self) -> int:
        return frames_in(scored(self.held, "valid", int(self.footage.lengths.sum())))

    def report_pieces(self, frames_in_all: float) -> list[Piece]:
        """Return as much as there is time to score."""
        affordable = round(_REPORT_SHARE * frames_in_all / COST_OF_REPORTING)
        return scored(self.held, "report", affordable * 3 // 4, stills=max(affordable // 4, 4))


def hold_out(folder: Path, split: Split) -> HeldOutFiles:
    with blaming("--footage: "):
        footage = Footage(folder)
    held = hold_out_footage(footage, split)
    roles = {each.role for each in held}
    if not roles - {"unused"}:
        raise MattekdError(
            f"--footage: {folder} has too little to hold any out, or has lost what was held out. "
            "Give at least one video of 8 frames, or three photographs."
        )
    if "report" not in roles:
        log.warning("There is so little footage that the report repeats the validation's.")
    return HeldOutFiles(footage, held)
