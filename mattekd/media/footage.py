"""What a folder of footage holds. Training and every command read it through this file."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from mattekd.errors import MattekdError, blaming
from mattekd.media.frames import Frame, count_frames, frame_size, is_moving, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips, Listing, Strings, list_files, open_each
from mattekd.media.readers import resized
from mattekd.ratios import require_enough_pixels

T = TypeVar("T")

_PAIRS = 5
_MOST_CHANGE = 0.55
"""Neighbouring frames measured up to 0.52, in fast motion, and photographs from 0.61."""


class Piece(NamedTuple):
    """A still, or some frames of a clip."""

    clip: int
    numbers: range


class Footage(Clips):
    """The clips of a file or folder. A still is a clip of one frame.

    It reads headers and a few frames. What cannot be opened is reported, and left out.
    """

    def __init__(self, path: Path, kind: str = "auto", found: Listing | None = None) -> None:
        """`found` takes the place of `find_clips(path, kind)`."""
        root = path if path.is_dir() else path.parent
        if not (found := find_clips(path, kind) if found is None else found):
            raise MattekdError(f"{path} holds no pictures or videos.")
        sizes, left_out = open_each(found, lambda files: _checked_size(root / files[0]))
        super().__init__(root, [found[name] for name in sizes], left_out)
        self.names, self._sizes = Strings(sizes), np.array(list(sizes.values()))

    def size(self, clip: int) -> Size:
        width, height = self._sizes[clip].tolist()
        return width, height

    def commonest_size(self) -> Size:
        """Return the size that the most frames have."""
        frames = Counter[Size]()
        for clip, length in enumerate(self.lengths.tolist()):
            frames[self.size(clip)] += length
        return frames.most_common(1)[0][0]

    def whole(self) -> "Excerpt":
        return Excerpt(self, [Piece(clip, range(n)) for clip, n in enumerate(self.lengths)])

    def read(self, piece: Piece, size: Size | None = None) -> Iterator[np.ndarray]:
        """Yield a piece's frames as RGB, stretched to `size`."""
        own = self.size(piece.clip)
        source = open_frames(self.frames(*piece), "RGB", own)
        scale = min(max(size[0] / own[0], size[1] / own[1]), 1) if size else 1
        return (resized(source.decode(frame, scale), size) for frame in source.frames)


class Excerpt(NamedTuple):
    """Some of the footage, such as what was trained on, or what was held out."""

    footage: Footage
    pieces: Sequence[Piece]


def find_clips(path: Path, kind: str = "auto") -> Listing:
    """List a file, or a folder at any depth, by name and in paths from the folder.

    A video or an animation is a clip. So are a folder's numbered pictures if they look like frames,
    and each other picture is a still. With the `kind` "frames" or "photos", looks do not count.
    """
    if not path.is_dir():
        if not path.is_file():
            pipe = "is a pipe or a device, but must be read twice. Save it"
            raise MattekdError(f"{path} {pipe if path.exists() else 'does not exist'}.")
        if path.suffix.lower() in (".heic", ".heif", ".hif"):  # FFmpeg would give one of its tiles.
            raise MattekdError(f"{path} cannot be read: convert it to PNG or JPEG.")
        return {path.name: [path.name]}
    return group_clips(path, list_files(path), kind)


def group_clips(root: Path, files: Iterable[str], kind: str = "auto") -> Listing:
    """Divide files under `root` into clips, as `find_clips` does."""
    found: Listing = {}
    for folder, own in _grouped(files, posixpath.dirname).items():
        sequences = list(_sequences(root, [f for f in own if not is_moving(root / f)], kind))
        for frames in sequences:
            found[(folder or ".") if len(sequences) == 1 else frames[0]] = frames
        taken = set().union(*sequences)
        found |= {file: [file] for file in own if file not in taken}
    return found


def thumbnail(frame: Frame) -> np.ndarray:
    source = open_frames([frame], "RGB")
    return resized(source.decode(frame, min(64 / min(source.size), 1)), (32, 32))


def change(first: np.ndarray, second: np.ndarray) -> float:
    """Return the share of two thumbnails' edges that differ: 0 for copies, 0.75 if unrelated."""
    ours, theirs = (np.stack(np.gradient(each, axis=(0, 1))) for each in (first, second))
    return float(abs(ours - theirs).mean() / max((abs(ours) + abs(theirs)).mean(), 0.5))


def spread(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` items, each from the middle of an equal part."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def spread_runs(length: int, count: int, frames: int) -> list[range]:
    """Return at most `count` runs of up to `frames` frames, each in the middle of an equal part."""
    frames = min(frames, length)
    middles = spread(range(length), min(count, length // frames))
    return [range(middle - frames // 2, middle - frames // 2 + frames) for middle in middles]


def sample(pieces: Sequence[Piece], count: int, frames: int) -> list[Piece]:
    """Return at most `count` runs of `frames` frames, from all over the pieces.

    No piece gives a second run before every one has given a first.
    """
    chosen, runs = spread(pieces, count), list[Piece]()
    # The shortest first, so that the longer ones make up for what they lack.
    for done, (clip, numbers) in enumerate(sorted(chosen, key=lambda piece: len(piece.numbers))):
        share = (count - len(runs)) // (len(chosen) - done)
        own = spread_runs(len(numbers), share, frames)
        runs += [Piece(clip, numbers[run.start : run.stop]) for run in own]
    return sorted(runs, key=lambda run: run.clip)


def _sequences(root: Path, pictures: list[str], kind: str) -> Iterator[list[str]]:
    """Yield those of one folder's pictures that are frames, clip by clip."""
    if kind == "frames" and len(pictures) > 1:
        yield pictures
    if kind in ("frames", "photos"):
        return
    for alike in _grouped(pictures, lambda name: re.sub(r"\d+", "0", name)).values():
        if _look_like_frames([root / name for name in alike]):
            # Takes such as a1_001 and a2_001 count from one number. Times of day do not.
            takes = list(_grouped(alike, lambda name: re.sub(r"\d+\D*$", "", name)).values())
            starts = {re.findall(r"\d+", take[0])[-1] for take in takes}
            for take in takes if len(starts) == 1 and min(map(len, takes)) > 1 else [alike]:
                by_size = _grouped(take, lambda name: _size_if_readable(root / name))
                yield from (frames for size, frames in by_size.items() if size and len(frames) > 1)


def _look_like_frames(files: Sequence[Path]) -> bool:
    """Whether most of a few pictures have the size of the next, and its edges in the same places.

    Names and brightness cannot tell: cameras number photographs too, and dark ones differ little.
    """
    changes = []
    for place in spread(range(len(files) - 1), _PAIRS):
        with suppress(MattekdError):  # Whoever needs the picture will report it.
            first, second = files[place : place + 2]
            same_size = frame_size(first) == frame_size(second)
            changes.append(change(thumbnail(first), thumbnail(second)) if same_size else 1)
    return bool(changes) and median(changes) < _MOST_CHANGE


def _grouped(names: Iterable[str], key: Callable[[str], T]) -> dict[T, list[str]]:
    groups: dict[T, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def _size_if_readable(picture: Path) -> Size | None:
    with suppress(MattekdError):
        return frame_size(picture)
    return None


def _checked_size(file: Path) -> Size:
    count_frames(file)  # It finds a video that is cut off.
    size = frame_size(file)
    with blaming(f"{file}: "):
        require_enough_pixels(size)
    return size
