"""Choosing among the footage, and reading it at the size at which it is scored."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from statistics import mode

import numpy as np

from mattekd.dataset.sources.layouts import find_parts
from mattekd.errors import MattekdError, blaming
from mattekd.evaluation.comparison.report import counted
from mattekd.evaluation.folders import Layers, ScoredFolder, find_truth, with_pictures
from mattekd.evaluation.testset import LONGEST_SIDE
from mattekd.inference.sources import open_source
from mattekd.media.footage import (
    Excerpt,
    Footage,
    Piece,
    find_clips,
    group_clips,
    spread,
    spread_runs,
)
from mattekd.media.images import Size
from mattekd.media.index import Listing, list_clips, list_files
from mattekd.media.readers import resized
from mattekd.ratios import SMALLEST_SIDE, default_ratio, require_enough_pixels, scaled

_RATE_OF_FRAMES = Fraction(25)
_SHORTEST_RUN = 25


@dataclass(frozen=True)
class Limits:
    """How much is scored, where 0 means all, and at what size."""

    frames: int = 100
    clips: int = 20
    photographs: int = 100
    size: Size | None = None
    """Scale to cover this, and crop. By default, shrink to a long side of 512."""

    def __post_init__(self) -> None:
        if self.size and not SMALLEST_SIDE <= min(self.size) <= max(self.size) <= LONGEST_SIDE:
            raise MattekdError(f"--size takes sides from {SMALLEST_SIDE} to {LONGEST_SIDE} pixels.")


class Clip:
    """The runs of frames that are scored of one clip, or a photograph."""

    def __init__(self, footage: Footage, pieces: Sequence[Piece], limits: Limits) -> None:
        self.index = index = pieces[0].clip
        name, file = footage.names[index], footage.file(index)
        self.path = file if footage.is_one_file[index] else file.parent
        self.name = self.path.name if name == "." else name
        self.runs = [run for piece in pieces for run in _runs(piece.numbers, limits.frames)]
        self.length = sum(map(len, self.runs))
        self.frames_left_out = sum(len(piece.numbers) for piece in pieces) - self.length
        self.rate = open_source(file, None, _RATE_OF_FRAMES).rate
        width, height = footage.size(index)
        if limits.size:
            self.size = self.real_size = limits.size
            self.scale = max(limits.size[0] / width, limits.size[1] / height)
        else:
            self.scale = default_ratio((width, height))
            self.size, self.real_size = scaled((width, height), self.scale), (width, height)
        require_enough_pixels(self.size)

    def fitted(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        wide, high = (max(round(side / self.scale), 1) for side in self.size)
        left, top = max(width - wide, 0) // 2, max(height - high, 0) // 2
        return np.atleast_3d(resized(pixels[top : top + high, left : left + wide], self.size))


class Selection:
    """The clips and photographs within the limits, and notes on the rest."""

    def __init__(self, excerpt: Excerpt, truth: ScoredFolder | None, limits: Limits) -> None:
        footage, pieces = excerpt
        self._footage, self.truth = footage, truth
        self.notes = [f"{name} is left out. {why}" for name, why in footage.left_out.items()]
        self.clips: list[Clip] = []
        offered: dict[int, list[Piece]] = {}
        for piece in pieces:
            offered.setdefault(piece.clip, []).append(piece)
        for noun, flag, limit, is_still in (
            ("clip", "--max-clips", limits.clips, False),
            ("photograph", "--max-photos", limits.photographs, True),
        ):
            own = [clip for clip in offered if (footage.lengths[clip] == 1) == is_still]
            chosen = spread(own, limit or len(own))
            if len(chosen) < len(own):
                self.notes.append(
                    f"{flag} left out {len(own) - len(chosen):,} of {counted(len(own), noun)}. "
                    "Those scored are spread evenly over the names."
                )
            for clip in chosen:
                try:
                    self.clips.append(Clip(footage, offered[clip], limits))
                except MattekdError as error:
                    self.leave_out(footage.names[clip], error)
        self.require_some()
        if cut := [clip.frames_left_out for clip in self.clips if clip.frames_left_out]:
            self.notes.append(
                f"--max-frames left out {counted(sum(cut), 'frame')} of "
                f"{counted(len(cut), 'clip')}. Those scored are the middle of a short clip, and "
                "spread evenly over a long one."
            )
        if truth and truth.lacking("img"):
            self.notes.append(
                "Foregrounds that have no whole picture were put on plain grey, which is an easy "
                "test. `mattekd compose` puts them on real backgrounds."
            )

    @property
    def typical_clip(self) -> Clip:
        """Return one of the size that the most frames have."""
        size = mode(clip.real_size for clip in self.clips for _ in range(clip.length))
        return next(clip for clip in self.clips if clip.real_size == size)

    def first_frame(self, clip: Clip) -> Layers | None:
        with suppress(MattekdError):  # The scoring reports it.
            return next(self.read(clip, clip.runs[0][:1]))
        return None

    def read(self, clip: Clip, run: range) -> Iterator[Layers]:
        """Yield each frame's `img` and, if there are true mattes, its `pha`."""
        if self.truth is None:
            for picture in self._footage.read(Piece(clip.index, run)):
                yield {"img": clip.fitted(picture)}
        else:
            for _, layers in self.truth.read(self._footage.names[clip.index], ["img"], run):
                yield {role: clip.fitted(layers[role]) for role in ("img", "pha")}

    def leave_out(self, name: str, error: MattekdError) -> None:
        self.notes.append(f"{name} is left out. {error}")

    def require_some(self) -> None:
        if not self.clips:
            raise MattekdError(f"None of the footage can be scored. {self.notes[-1]}")


def open_footage(
    paths: Sequence[Path], true_dir: Path | None, input_type: str
) -> tuple[Excerpt, ScoredFolder | None]:
    """Open files and folders, with their true mattes. With no paths, those have the pictures."""
    if not paths and true_dir is None:
        raise MattekdError("Give --footage, or a --true-dir that holds pictures too.")
    paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    with blaming("--footage: "):
        files = [file for path in paths for file in _inputs(path)]
        if true_dir is None:
            root = Path(os.path.commonpath([p if p.is_dir() else p.parent for p in paths]))
            names = dict.fromkeys(str(file.relative_to(root)) for file in files)
            return Footage(root, found=group_clips(root, names, input_type)).whole(), None
    truth = find_truth(true_dir, ["img", "fgr"], input_type)
    if not (found := _own_pictures(truth, paths)):
        truth = _paired(truth, paths, files, input_type)
        found = _own_pictures(truth, [])
    return Footage(truth.root, found=found).whole(), truth


def _inputs(path: Path) -> list[Path]:
    """Return the videos and pictures. Of a test set, return only its inputs."""
    if not path.is_dir():
        return [path.parent / name for name in find_clips(path)]
    labels = {
        folder
        for part in find_parts(path)
        for role, folder in part.layers.items()
        if part.is_complete and role != ("img" if "img" in part.layers else "fgr")
    }
    files = (path / file for file in list_files(path))
    return [file for file in files if labels.isdisjoint(file.parents)]


def _own_pictures(truth: ScoredFolder, paths: Sequence[Path]) -> Listing:
    """List the pictures that a test set has itself, as far as they lie under the paths."""
    root, wanted, found = truth.root.resolve(), [path.resolve() for path in paths], {}
    for clip in truth.clips:
        files = truth.files(clip)
        pictures = files.get("img") or files.get("fgr")
        if pictures and (not wanted or any(map((root / pictures[0]).is_relative_to, wanted))):
            found[clip] = pictures
    return found


def _paired(
    truth: ScoredFolder, paths: Sequence[Path], files: list[Path], input_type: str
) -> ScoredFolder:
    if len(paths) != 1:
        raise MattekdError(
            f"{truth.root} holds no com/ or image/ for this footage, so --footage must be one "
            "folder whose files are named like the mattes."
        )
    root, mattes = paths[0] if paths[0].is_dir() else paths[0].parent, truth.root.resolve()
    if mattes.is_relative_to(paths[0].resolve()):
        files = [file for file in files if not file.parent.resolve().is_relative_to(mattes)]
        if not files:
            raise MattekdError(f"--footage: {root} holds only the true mattes.")
    names = [str(file.relative_to(root)) for file in files]
    return with_pictures(truth, root, list_clips(root, False, True, names), input_type)


def _runs(numbers: range, most: int) -> list[range]:
    """Return at most so many of the frames: the middle of a short clip, or runs from all over."""
    most = most or len(numbers)
    count = max(min(len(numbers) // (2 * most), most // _SHORTEST_RUN), 1)
    return [
        numbers[run.start : run.stop] for run in spread_runs(len(numbers), count, most // count)
    ]
