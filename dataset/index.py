"""Listing folders of images."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mattekd.errors import MattekdError, first_line, listing

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


class Strings:
    """Many strings in one buffer.

    Reading a list writes to its items' reference counts, so every forked worker would copy it.
    """

    def __init__(self, items: Iterable[str]) -> None:
        encoded = [os.fsencode(item) for item in items]
        self._buffer = b"".join(encoded)
        self._bounds = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._buffer[self._bounds[index] : self._bounds[index + 1]])


class Clips:
    """Clips of image files under one folder. A still is a clip of one frame."""

    def __init__(self, root: Path, clips: Sequence[Sequence[str]]) -> None:
        self.root = root
        self.lengths = np.array([len(clip) for clip in clips], dtype=int)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._names = Strings(name for clip in clips for name in clip)

    def __len__(self) -> int:
        return len(self.lengths)

    def frames(self, clip: int, numbers: Iterable[int]) -> list[Path]:
        """Return a clip's frames by number, wrapping round its end."""
        start, length = self.starts[clip], self.lengths[clip]
        return [self.root / self._names[start + number % length] for number in numbers]


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def stills_in(folder: Path) -> Clips:
    return Clips(folder, [[name] for name in _images(folder)])


def clips_in(folder: Path) -> Clips:
    clips = [[f"{clip}/{name}" for name in _images(folder / clip)] for clip in _folders(folder)]
    return Clips(folder, [clip for clip in clips if clip])


def media_under(folder: Path, other_suffixes: tuple[str, ...]) -> list[str]:
    """Return the images, and the files with these other suffixes, at any depth."""
    suffixes, found, visited = (*_IMAGE_SUFFIXES, *other_suffixes), [], set()

    def visit(prefix: str) -> None:
        if (real := (folder / prefix).resolve()) in visited:  # A link may lead in a circle.
            return
        visited.add(real)
        for entry in _entries(folder / prefix):
            if entry.is_dir():
                visit(f"{prefix}{entry.name}/")
            elif entry.name.lower().endswith(suffixes):
                found.append(prefix + entry.name)

    visit("")
    return found


def paired_stills(first: Path, second: Path) -> tuple[Clips, Clips]:
    """Pair two folders' images by name."""
    left, right = _paired_images(first, second)
    return Clips(first, [[name] for name in left]), Clips(second, [[name] for name in right])


def paired_clips(first: Path, second: Path) -> tuple[Clips, Clips]:
    """Pair two folders' clips, and their frames, by name."""
    clips = _folders(first)
    _require_partners(first, clips, second, _folders(second))
    lefts, rights = [], []
    for clip in clips:
        left, right = _paired_images(first / clip, second / clip)
        if left:
            lefts.append([f"{clip}/{name}" for name in left])
            rights.append([f"{clip}/{name}" for name in right])
    return Clips(first, lefts), Clips(second, rights)


def _paired_images(first: Path, second: Path) -> tuple[list[str], list[str]]:
    left, right = _by_stem(first), _by_stem(second)
    _require_partners(first, list(left), second, list(right))
    return list(left.values()), [right[stem] for stem in left]


def _by_stem(folder: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for name in _images(folder):
        other = names.setdefault(name.rpartition(".")[0], name)
        if other != name:
            raise MattekdError(f"{folder} has both {other} and {name}. Keep one of them.")
    return names


def _require_partners(first: Path, left: list[str], second: Path, right: list[str]) -> None:
    for folder, names, other, others in (
        (first, left, second, right),
        (second, right, first, left),
    ):
        if alone := sorted(set(names) - set(others)):
            raise MattekdError(f"{other} has no partner for {listing(alone)} of {folder}.")


def _images(folder: Path) -> list[str]:
    return [e.name for e in _entries(folder) if e.name.lower().endswith(_IMAGE_SUFFIXES)]


def _folders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise MattekdError(f"Cannot list {folder}: {first_line(error)}.") from error
    return sorted(visible, key=lambda entry: natural_order(entry.name))
