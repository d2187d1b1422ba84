"""Doing without unreadable files, as long as they are few."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from mattekd.errors import MattekdError
from mattekd.media.frames import count_frames
from mattekd.media.index import Clips, list_clips
from mattekd.media.video import is_video

log = logging.getLogger(__name__)

_ALWAYS_ALLOWED = 3
"""Among few samples, one unlucky file would be a large share."""


def readable_clips(*layers: tuple[Path, Sequence[list[str]]]) -> list[Clips]:
    """Open each layer's clips, but for those that have a broken video in any layer."""
    left_out = {}
    for root, clips in layers:
        for number, (file, *_) in enumerate(clips):
            try:
                if is_video(file):
                    count_frames(root / file)
            except MattekdError as error:
                left_out[number] = str(error)
    if left_out and len(left_out) == len(layers[0][1]):
        raise MattekdError(next(iter(left_out.values())))
    for problem in left_out.values():
        log.warning("%s It is left out.", problem)
    opened = [
        Clips(root, [clip for number, clip in enumerate(clips) if number not in left_out])
        for root, clips in layers
    ]
    opened[0].left_out = {layers[0][1][number][0]: why for number, why in left_out.items()}
    return opened


def readable_in(folder: Path, stills: bool) -> Clips:
    return readable_clips((folder, list(list_clips(folder, stills).values())))[0]


def by_file(problems: Iterable[str]) -> dict[str, str]:
    """Keep one message for each file. A message names its file, and then the cause."""
    return {problem.partition(": ")[0]: problem for problem in problems}


def require_readable(problems: Iterable[str], read: int, share: float) -> None:
    """Raise if too many files failed, beside so many samples that were read."""
    files = list(by_file(problems).values())
    if len(files) > (min(_ALWAYS_ALLOWED + share * read, read) if share else 0):
        raise MattekdError(
            f"{files[-1]} That makes {len(files)} unreadable file(s) beside {read} good samples, "
            "past --max-unreadable-share. `mattekd check-data` lists all bad files."
        )
