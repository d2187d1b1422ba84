"""Choosing among the footage, and reading it at the size at which it is scored."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from mattekd.dataset.sources.mattes import open_mattes
from mattekd.errors import MattekdError
from mattekd.evaluation.benchmark import on_plain_grey
from mattekd.evaluation.comparison.listing import Listed, list_footage
from mattekd.evaluation.comparison.report import counted
from mattekd.evaluation.folders import find_truth
from mattekd.evaluation.testset import LONGEST_SIDE
from mattekd.inference.predictors import default_ratio
from mattekd.inference.sources import open_source
from mattekd.media.images import Size
from mattekd.media.index import Clips
from mattekd.media.readers import PictureReader, resized

T = TypeVar("T")

SMALLEST_SIDE = 16
_RATE_OF_FRAMES = Fraction(25)


@dataclass(frozen=True)
class Limits:
    """How much is scored, where 0 means all, and at what size."""

    frames: int = 100
    clips: int = 20
    photographs: int = 100
    size: Size | None = None
    """Scale to cover this, and crop. By default, shrink to a long side of 512."""

    def __post_init__(self) -> None:
        if min(self.frames, self.clips, self.photographs) < 0:
            raise MattekdError("--max-frames, --max-clips and --max-photos must be at least 0.")
        if self.size and not SMALLEST_SIDE <= min(self.size) <= max(self.size) <= LONGEST_SIDE:
            raise MattekdError(f"--size takes sides from {SMALLEST_SIDE} to {LONGEST_SIDE} pixels.")


class Frame(NamedTuple):
    picture: np.ndarray
    true_matte: np.ndarray | None


class Clip:
    """An opened clip or photograph. Nothing of it is kept in memory."""

    def __init__(self, listed: Listed, limits: Limits) -> None:
        self.listed, self.name, (first, *more) = listed, listed.name, listed.pictures
        self.reader = (
            PictureReader(first.parent, listed.pictures, None, _RATE_OF_FRAMES, related=True)
            if more
            else open_source(first, None, _RATE_OF_FRAMES)
        )
        self.length = min(self.reader.length, limits.frames or self.reader.length)
        width, height = self.reader.size
        if limits.size:
            self.size, self.scale = (
                limits.size,
                max(limits.size[0] / width, limits.size[1] / height),
            )
        else:
            self.scale = default_ratio((width, height))
            self.size = round(width * self.scale), round(height * self.scale)
        if min(self.size) < SMALLEST_SIDE:
            raise MattekdError(f"{width}×{height} pixels are too few to matte.")

    def fitted(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        wide, high = (max(round(side / self.scale), 1) for side in self.size)
        left, top = max(width - wide, 0) // 2, max(height - high, 0) // 2
        return np.atleast_3d(resized(pixels[top : top + high, left : left + wide], self.size))


class Footage:
    """The clips and photographs within the limits, and notes on the rest."""

    def __init__(
        self, paths: Sequence[Path], true_dir: Path | None, limits: Limits, input_type: str
    ) -> None:
        self._truth = find_truth(true_dir, ["img", "fgr"], input_type) if true_dir else None
        self.has_true_mattes = self._truth is not None
        self.notes: list[str] = []
        self.clips: list[Clip] = []
        self._faults: list[str] = []
        listed = list_footage(paths, self._truth, input_type)
        for noun, flag, limit, is_still in (
            ("clip", "--max-clips", limits.clips, False),
            ("photograph", "--max-photos", limits.photographs, True),
        ):
            own = [each for each in listed if each.is_photograph == is_still]
            chosen = spread(own, limit or len(own))
            if len(chosen) < len(own):
                self.notes.append(
                    f"{flag} left out {len(own) - len(chosen):,} of {counted(len(own), noun)}. "
                    "Those scored are spread evenly over the names."
                )
            for each in chosen:
                try:
                    self.clips.append(Clip(each, limits))
                except MattekdError as error:
                    self.leave_out(each.name, error)
        self.require_some(self.clips)
        self._note_limits(limits)

    @property
    def commonest_size(self) -> Size:
        frames = Counter[Size]()
        for clip in self.clips:
            frames[clip.size] += clip.length
        return frames.most_common(1)[0][0]

    def frames(self, clip: Clip) -> Iterator[Frame]:
        pictures = (frame.pixels for frame in itertools.islice(clip.reader.frames(), clip.length))
        if self._truth is None:
            yield from (Frame(clip.fitted(picture), None) for picture in pictures)
            return
        stored = Clips(Path(), [[str(file) for file in clip.listed.mattes]])
        if stored.lengths[0] != clip.reader.length:
            raise MattekdError(
                f"It has {clip.reader.length} frames, but {stored.file(0)} has {stored.lengths[0]}."
            )
        wanted = stored.frames(0, range(clip.length))
        mattes = open_mattes(self._truth.reader, wanted, clip.reader.size)
        for picture, frame in zip(pictures, mattes.frames, strict=True):
            matte = mattes.decode(frame, 1)
            whole = on_plain_grey(picture, matte) if clip.listed.is_foreground else picture
            yield Frame(clip.fitted(whole), clip.fitted(matte))

    def leave_out(self, name: str, error: MattekdError) -> None:
        self._faults.append(f"{name} is left out. {error}")
        self.notes.append(self._faults[-1])

    def require_some(self, usable: Sequence[Clip]) -> None:
        if not usable:
            raise MattekdError(f"None of the footage can be scored. {self._faults[0]}")

    def _note_limits(self, limits: Limits) -> None:
        if cut := [rest for clip in self.clips if (rest := clip.reader.length - clip.length)]:
            self.notes.append(
                f"--max-frames left out {counted(sum(cut), 'frame')}: those after the first "
                f"{limits.frames} of {counted(len(cut), 'clip')}."
            )
        if any(clip.listed.is_foreground for clip in self.clips):
            self.notes.append(
                "Foregrounds that have no whole picture were put on plain grey, which is an easy "
                "test. `mattekd compose` puts them on real backgrounds."
            )


def spread(items: Sequence[T], count: int) -> list[T]:
    """Return at most so many of the items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]
