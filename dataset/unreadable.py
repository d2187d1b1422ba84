"""Doing without unreadable files, as long as they are few."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mattekd.errors import MattekdError
from mattekd.media.frames import count_frames
from mattekd.media.index import Clips, list_clips, open_each
from mattekd.media.video import is_video

_ALWAYS_ALLOWED = 3
"""Among few samples, one unlucky file would be a large share."""


def readable_clips(*layers: tuple[Path, Sequence[list[str]]]) -> list[Clips]:
    """Open each layer's clips, but for those that have a broken video in any layer."""
    roots, listings = zip(*layers, strict=True)
    clips = {own[0][0]: own for own in zip(*listings, strict=True)}

    def count(firsts: list[str]) -> list[int]:
        return [count_frames(r / f) for r, f in zip(roots, firsts, strict=True) if is_video(f)]

    kept, left_out = open_each({name: [f[0] for f in own] for name, own in clips.items()}, count)
    return [
        Clips(root, [clips[name][layer] for name in kept], left_out)
        for layer, root in enumerate(roots)
    ]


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
