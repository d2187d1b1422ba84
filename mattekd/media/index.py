"""Listing folders of images and videos, as people keep them."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from mattekd.errors import MattekdError, first_line, listing
from mattekd.media.frames import Frame, count_frames, is_moving
from mattekd.media.images import is_image
from mattekd.media.video import VideoFrame, is_video
from mattekd.paths import natural_order

log = logging.getLogger(__name__)

T = TypeVar("T")

_LITTER = (
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"),
    *("Thumbs.db", "desktop.ini"),
)
MOST_DEPTH = 32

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

    def __init__(
        self, root: Path, clips: Sequence[Sequence[str]], left_out: dict[str, str] | None = None
    ) -> None:
        """`left_out` says, by name, why further clips could not be opened."""
        self.root, self.left_out = root, left_out or {}
        files = np.array([len(clip) for clip in clips], dtype=int)
        self._first_files = np.cumsum(files) - files
        self._names = Strings(name for clip in clips for name in clip)
        self.lengths = np.array(
            [count_frames(root / clip[0]) if len(clip) == 1 else len(clip) for clip in clips],
            dtype=int,
        )
        self.is_one_file = files == 1
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def frames(self, clip: int, numbers: Iterable[int]) -> list[Frame]:
        """Return a clip's frames by number, wrapping round its end."""
        first, length = self._first_files[clip], self.lengths[clip]
        if self.is_one_file[clip] and (not is_image(name := self._names[first]) or length > 1):
            return [VideoFrame(self.root / name, int(number % length)) for number in numbers]
        return [self.root / self._names[first + number % length] for number in numbers]

    def file(self, clip: int) -> Path:
        """Return a clip's first file."""
        return self.root / self._names[self._first_files[clip]]

    def files(self, clip: int) -> list[Path]:
        first, count = self._first_files[clip], 1 if self.is_one_file[clip] else self.lengths[clip]
        return [self.root / self._names[first + number] for number in range(count)]

    def only(self, clips: Iterable[int]) -> "Clips":
        names = [[str(file.relative_to(self.root)) for file in self.files(clip)] for clip in clips]
        return Clips(self.root, names, self.left_out)


def open_each(
    found: Listing, open_one: Callable[[list[str]], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """Return by name the clips that open, and why the others are left out. Raise if all are."""
    opened, left_out = {}, {}
    for name, files in found.items():
        try:
            opened[name] = open_one(files)
        except MattekdError as error:
            left_out[name] = str(error)
    if left_out and not opened:
        raise MattekdError(next(iter(left_out.values())))
    for problem in left_out.values():
        log.warning("%s It is left out.", problem)
    return opened, left_out


def list_files(folder: Path) -> list[str]:
    """List the videos and images at any depth, and report all other files."""
    found, others = list[str](), list[str]()
    for path in _walk(folder, "", ()):
        (found if is_image(path) or is_video(path) else others).append(path)
    if others:
        examples = {Path(path).suffix.lower(): path for path in reversed(others)}
        log.warning(
            "In %s, %d file(s) such as %s are left out. Convert any pictures among them to PNG "
            "or JPEG, and videos to MP4.",
            *(folder, len(others), listing(examples.values())),
        )
    return found


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    if trail := descend(folder / prefix, above):
        for entry in entries(folder / prefix):
            path = prefix + entry.name
            yield from _walk(folder, f"{path}/", trail) if entry.is_dir() else [path]


def list_clips(
    folder: Path, stills: bool, is_clip: bool = False, only: Sequence[str] = ()
) -> Listing:
    """List a layer of a labelled set, whose layout says what is a clip, or `only` these files.

    The images of a subfolder are the frames of one clip, unless `stills`. Those directly in the
    folder are stills, unless it `is_clip` too, by the name ".".
    """
    found: Listing = {}
    frames: Listing = {}

    def add(name: str, files: list[str]) -> None:
        # The same name with another extension: a pair could not tell which is meant.
        found[f"{files[0]}?" if name in found else name] = files

    for path in only or list_files(folder):
        parent = path.rpartition("/")[0] or "."
        is_frame = is_image(path) and not stills and (is_clip or parent != ".")
        if is_frame and parent in frames:
            frames[parent].append(path)
        elif is_frame and not is_moving(folder / path):
            add(parent, frames.setdefault(parent, [path]))
        else:
            add(_stem(path), [path])
    return found


def paired(first: Path, second: Path, stills: bool) -> tuple[Clips, Clips]:
    """Pair two folders' clips, and their frames, by name."""
    lefts, rights = paired_files(first, second, stills)
    pair = Clips(first, lefts), Clips(second, rights)
    require_same_lengths(*pair)
    return pair


def paired_files(
    first: Path, second: Path, stills: bool, is_clip: bool = False
) -> tuple[list[list[str]], list[list[str]]]:
    """Return each folder's clips, as `list_clips` finds them, in the same order."""
    left, right = list_clips(first, stills, is_clip), list_clips(second, stills, is_clip)
    lefts, rights = [], []
    for name, partner in partners(first, left, second, right).items():
        ours, theirs = left[name], right[partner]
        sides = (first, ours), (second, theirs)
        if max(len(ours), len(theirs)) > 1 and not any(is_moving(f / own[0]) for f, own in sides):
            theirs = paired_frames(first, ours, second, theirs)
        lefts.append(ours)
        rights.append(theirs)
    return lefts, rights


def paired_frames(first: Path, ours: list[str], second: Path, theirs: list[str]) -> list[str]:
    """Put one folder's pictures in the order of their namesakes in another."""
    own, other = _by_stem(first, ours), _by_stem(second, theirs)
    matched = partners((first / ours[0]).parent, own, (second / theirs[0]).parent, other)
    return [other[stem] for stem in matched.values()]


def require_same_lengths(first: Clips, second: Clips) -> None:
    for clip in np.flatnonzero(first.lengths != second.lengths)[:1]:
        raise MattekdError(
            f"{first.file(clip)} has {first.lengths[clip]} frames, but {second.file(clip)} has "
            f"{second.lengths[clip]}."
        )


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
    name = re.sub(r"(^|/)matting_(?=[0-9]+(/|$))", r"\1clip_", name)  # AISegment's subfolders.
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", name)


def _by_stem(folder: Path, paths: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for path in paths:
        if (other := names.setdefault(_stem(path.rpartition("/")[2]), path)) != path:
            raise MattekdError(f"{folder} has both {other} and {path}. Keep one of them.")
    return names


def _stem(path: str) -> str:
    return path.rpartition(".")[0]


def descend(folder: Path, above: tuple[Path, ...]) -> tuple[Path, ...]:
    """Add a folder to those that led to it. Return none if a link has led in a circle."""
    if len(above) > MOST_DEPTH:
        raise MattekdError(f"{folder} lies more than {MOST_DEPTH} folders deep in its set.")
    real = folder.resolve()
    return () if real in above else (*above, real)


def entries(folder: Path, ordered: bool = True) -> list[os.DirEntry[str]]:
    """List a folder without its hidden files and the litter of file managers."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if e.name[0] != "." and e.name not in _LITTER]
        if any(e.is_symlink() and not (e.is_dir() or e.is_file()) for e in visible):
            _report_broken_links(folder)
    except OSError as error:
        raise MattekdError(f"Cannot list {folder}: {first_line(error)}.") from error
    return sorted(visible, key=lambda entry: natural_order(entry.name)) if ordered else visible


@cache
def _report_broken_links(folder: Path) -> None:
    broken = sorted(path.name for path in folder.iterdir() if not path.exists())
    log.warning("In %s, these links lead nowhere: %s.", folder, listing(broken, limit=3))
