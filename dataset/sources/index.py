"""Listing folders of images and videos, as people keep them."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mattekd.errors import MattekdError, first_line, listing
from mattekd.media.frames import Frame
from mattekd.media.video import VideoFrame, count_frames, is_video

log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".avif",
    ".gif",
)
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".exr", ".dpx", ".psd", ".dng", ".cr2", ".nef", ".jxl")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")
_FOLDER_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "fgr": ("fgr", "fg", "foreground", "foregrounds"),
    "img": ("img", "image", "images", "com"),
    "pha": ("pha", "alpha", "alphas", "matte", "mattes", "mask", "masks"),
    "seg": ("seg", "mask", "masks", "label", "labels"),
}

Listing = dict[str, list[str]]
"""For each clip's name, the paths of its frames, or the path of its video."""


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
    """Clips under one folder: each some image files, or one video. A still has one frame."""

    def __init__(self, root: Path, clips: Sequence[Sequence[str]]) -> None:
        self.root = root
        files = np.array([len(clip) for clip in clips], dtype=int)
        self._first_files = np.cumsum(files) - files
        self._names = Strings(name for clip in clips for name in clip)
        self.lengths = np.array(
            [count_frames(root / clip[0]) if is_video(clip[0]) else len(clip) for clip in clips],
            dtype=int,
        )
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def frames(self, clip: int, numbers: Iterable[int]) -> list[Frame]:
        """Return a clip's frames by number, wrapping round its end."""
        first, length = self._first_files[clip], self.lengths[clip]
        if is_video(name := self._names[first]):
            return [VideoFrame(self.root / name, int(number % length)) for number in numbers]
        return [self.root / self._names[first + number % length] for number in numbers]

    def file(self, clip: int) -> Path:
        """Return a clip's first file."""
        return self.root / self._names[self._first_files[clip]]


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def subfolder(folder: Path, role: str) -> Path | None:
    """Return the subfolder for `train`, `fgr` and the like, under any of its usual names."""
    if not folder.is_dir():
        return None
    names = {e.name.lower(): e.name for e in _entries(folder, ordered=False) if e.is_dir()}
    return next((folder / names[name] for name in _FOLDER_NAMES[role] if name in names), None)


def list_clips(folder: Path, stills: bool) -> Listing:
    """List the videos and images at any depth.

    The images of a subfolder are the frames of one clip, unless `stills`. Loose ones are stills.
    """
    found: Listing = {}
    visited, unreadable = set(), []

    def add(name: str, files: list[str]) -> None:
        # The same name with another extension: a pair could not tell which is meant.
        found[f"{files[0]}?" if name in found else name] = files

    def visit(prefix: str) -> None:
        if (real := (folder / prefix).resolve()) in visited:  # A link may lead in a circle.
            return
        visited.add(real)
        frames = []
        for entry in _entries(folder / prefix):
            path, lowered = prefix + entry.name, entry.name.lower()
            if entry.is_dir():
                visit(f"{path}/")
            elif is_image(lowered) and prefix and not stills:
                frames.append(path)
            elif is_image(lowered) or is_video(lowered):
                add(_stem(path), [path])
            elif lowered.endswith(_UNREADABLE_SUFFIXES):
                unreadable.append(path)
        if frames:
            add(prefix[:-1], frames)

    visit("")
    if unreadable:
        names = listing(unreadable, limit=3)
        log.warning("In %s, %s cannot be read: convert them to PNG or JPEG.", folder, names)
    return found


def stills_in(folder: Path) -> Clips:
    return Clips(folder, list(list_clips(folder, stills=True).values()))


def clips_in(folder: Path) -> Clips:
    return Clips(folder, list(list_clips(folder, stills=False).values()))


def paired(first: Path, second: Path, stills: bool) -> tuple[Clips, Clips]:
    """Pair two folders' clips, and their frames, by name."""
    left, right = list_clips(first, stills), list_clips(second, stills)
    lefts, rights = [], []
    for name, partner in partners(first, left, second, right).items():
        ours, theirs = left[name], right[partner]
        if max(len(ours), len(theirs)) > 1 and not (is_video(ours[0]) or is_video(theirs[0])):
            own, other = _by_stem(first, ours), _by_stem(second, theirs)
            theirs = [
                other[stem]
                for stem in partners(first / name, own, second / partner, other).values()
            ]
        lefts.append(ours)
        rights.append(theirs)
    pair = Clips(first, lefts), Clips(second, rights)
    for clip in np.flatnonzero(pair[0].lengths != pair[1].lengths)[:1]:
        ours, theirs = ([str(side.file(clip)), str(side.lengths[clip])] for side in pair)
        raise MattekdError(f"{ours[0]} has {ours[1]} frames, but {theirs[0]} has {theirs[1]}.")
    return pair


def partners(
    first: Path, left: Mapping[str, object], second: Path, right: Mapping[str, object]
) -> dict[str, str]:
    """Match every name with one on the other side: the same or, failing that, one like it."""
    for folder, names in ((first, left), (second, right)):
        if twice := next((name for name in names if name.endswith("?")), None):
            raise MattekdError(f"{folder} has {twice[:-1]} under two extensions. Keep one of them.")
    spare = {_loosely(name): name for name in right if name not in left}
    matched = {name: name if name in right else spare.pop(_loosely(name), "") for name in left}
    if alone := [name for name, partner in matched.items() if not partner]:
        raise MattekdError(f"{second} has no partner for {listing(alone)} of {first}.")
    taken = set(matched.values())
    if alone := [name for name in right if name not in taken]:
        raise MattekdError(f"{first} has no partner for {listing(alone)} of {second}.")
    return matched


def _loosely(name: str) -> str:
    """Drop case, the way that accents are stored, padding zeros, and endings like `_alpha`."""
    name = unicodedata.normalize("NFC", name).casefold()
    name = re.sub(r"[-_. ](alpha|pha|matte|mask|seg|label|fgr|fg|rgb|img|com)(?=/|$)", "", name)
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", name)


def _by_stem(folder: Path, paths: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for path in paths:
        if (other := names.setdefault(_stem(path.rpartition("/")[2]), path)) != path:
            raise MattekdError(f"{folder} has both {other} and {path}. Keep one of them.")
    return names


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def _entries(folder: Path, ordered: bool = True) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise MattekdError(f"Cannot list {folder}: {first_line(error)}.") from error
    return sorted(visible, key=lambda entry: natural_order(entry.name)) if ordered else visible
