"""Finding what is to be scored in a folder of true mattes, and its partners among predictions."""

import logging
import posixpath
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mattekd.dataset.sources.layouts import Part, find_parts
from mattekd.dataset.sources.mattes import open_mattes, stored_samples
from mattekd.errors import MattekdError, listing
from mattekd.media import index
from mattekd.media.frames import is_moving, open_frames
from mattekd.media.images import image_size
from mattekd.media.index import Clips
from mattekd.media.mattes import MatteReader

log = logging.getLogger(__name__)

Layers = dict[str, np.ndarray]
"""One frame's pixels by role: `pha`, and `fgr` and `img` where they are needed and there."""


@dataclass(frozen=True)
class Series:
    """The frames of one clip, or the photographs of one folder."""

    files: dict[str, list[str]]
    """For each role, the paths inside the set: of pictures, or of one video."""
    is_clip: bool


@dataclass(frozen=True)
class ScoredFolder:
    """True mattes or predictions."""

    root: Path
    series: dict[str, Series]
    may_hold_ones: bool = True
    """Whether its mattes may be masks of 0 and 1."""

    @cached_property
    def reader(self) -> MatteReader:
        mattes = Clips(self.root, [each.files["pha"] for each in self.series.values()])
        return MatteReader(stored_samples(mattes), ones=self.may_hold_ones)

    def lacking(self, role: str) -> list[str]:
        return [name for name, each in self.series.items() if role not in each.files]

    def read(self, name: str, roles: Collection[str]) -> Iterator[tuple[str, Layers]]:
        """Yield each frame's name and pixels, for the matte and those of the roles it has."""
        series = self.series[name]
        clips = {
            role: Clips(self.root, [files])
            for role, files in series.files.items()
            if role == "pha" or role in roles
        }
        length = int(clips["pha"].lengths[0])
        step = length if series.is_clip else 1  # A clip is streamed, in one pass of its decoder.
        for first in range(0, length, step):
            numbers = range(first, min(first + step, length))
            mattes = open_mattes(self.reader, clips["pha"].frames(0, numbers))
            sources = {
                role: open_frames(clip.frames(0, numbers), "RGB", mattes.size)
                for role, clip in clips.items()
                if role != "pha"
            } | {"pha": mattes}
            for place, frame in enumerate(mattes.frames):
                yield (
                    frame.stem if isinstance(frame, Path) else str(frame.number),
                    {role: each.decode(each.frames[place], 1) for role, each in sources.items()},
                )


def find_truth(root: Path, roles: Collection[str], input_type: str = "auto") -> ScoredFolder:
    """List the mattes with their partners of these roles, and say what is left out."""
    series = _series_in(root, _scored_parts(root), roles)
    for name, each in series.items():
        if input_type != "auto" and not any(
            is_moving(root / files[0]) for files in each.files.values()
        ):
            series[name] = replace(each, is_clip=input_type == "frames")
        elif each.is_clip and _sizes_differ(root, each):
            log.warning("The pictures of %s differ in size, so they are photographs.", root / name)
            series[name] = replace(each, is_clip=False)
    return ScoredFolder(root, series)


def find_predictions(root: Path, truth: ScoredFolder, roles: Collection[str]) -> ScoredFolder:
    """Return the predictions under the truth's names, and in its order."""
    found = _series_in(root, _scored_parts(root), roles)
    if len(found) == len(truth.series) == 1 and "." in (*found, *truth.series):
        found = dict(zip(truth.series, found.values(), strict=True))
    series = {}
    for name, partner in index.partners(truth.root, truth.series, root, found).items():
        true = truth.series[name]
        files = {
            role: _aligned(truth.root, true.files["pha"], root, own)
            for role, own in found[partner].files.items()
        }
        series[name] = Series(files, true.is_clip)
    # A prediction whose highest level is 1 is nearly empty, unless the truth is stored so too.
    return ScoredFolder(root, series, truth.reader.has_ones)


def files_in(root: Path) -> Iterator[Path]:
    """Yield all that belongs to a test set or to predictions, whether it is scored or not."""
    parts = find_parts(root) if root.is_dir() else []
    for folder in [folder for part in parts for folder in part.layers.values()] or [root]:
        if folder.is_dir():
            yield from (folder / file for (file,) in index.list_clips(folder, stills=True).values())
    if (record := root / "compose.json").exists():
        yield record


def _scored_parts(root: Path) -> list[Part]:
    if not root.is_dir():
        raise MattekdError(f"{root} is not a folder.")
    parts = find_parts(root)
    if parts and not any(part.layers for part in parts):
        return [Part(".", {"pha": root})]  # Nothing but mattes.
    if not (labelled := [part for part in parts if "pha" in part.layers]):
        raise MattekdError(
            f"{root} holds no mattes, such as <subset>/<clip>/pha/<frame>.png or mask/<name>.png."
        )
    if unlabelled := [part.name for part in parts if "pha" not in part.layers]:
        log.warning("In %s, these have no mattes and are left out: %s.", root, listing(unlabelled))
    training = [part.name for part in labelled if part.split == "train"]
    if 0 < len(training) < len(labelled):
        log.warning("In %s, these are for training and are left out: %s.", root, listing(training))
        return [part for part in labelled if part.split != "train"]
    return labelled


def _series_in(root: Path, parts: list[Part], roles: Collection[str]) -> dict[str, Series]:
    series = {}
    for part in parts:
        listings = {
            role: {
                name: [str(folder.relative_to(root) / file) for file in files]
                for name, files in index.list_clips(folder, stills=False, is_clip=True).items()
            }
            for role, folder in part.layers.items()
            if role == "pha" or role in roles
        }
        if not (mattes := listings["pha"]):
            raise MattekdError(f"{part.layers['pha']} holds no images or videos.")
        partners = {
            role: index.partners(part.layers["pha"], mattes, part.layers[role], own)
            for role, own in listings.items()
        }
        for name, own in mattes.items():
            files = {
                role: _aligned(root, own, root, listings[role][partners[role][name]])
                for role in listings
            }
            is_clip = part.is_clip if name == "." else not part.holds_photographs
            has_video = any(is_moving(root / each[0]) for each in files.values())
            path = posixpath.normpath(f"{part.name}/{name}")
            series[path] = Series(files, is_clip or has_video)
    return series


def _aligned(first: Path, ours: list[str], second: Path, theirs: list[str]) -> list[str]:
    """Put pictures in the order of their partners. A video pairs by frame number."""
    if not (is_moving(first / ours[0]) or is_moving(second / theirs[0])):
        return index.paired_frames(first, ours, second, theirs)
    if (first, ours) != (second, theirs):
        index.require_same_lengths(Clips(first, [ours]), Clips(second, [theirs]))
    return theirs


def _sizes_differ(root: Path, series: Series) -> bool:
    if any(is_moving(root / files[0]) for files in series.files.values()):
        return False
    return len({image_size(root / file) for file in series.files["pha"]}) > 1
