"""Finding what is to be scored in a folder of true mattes, and its partners among predictions."""

import logging
import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mattekd.dataset.sources.layouts import Part, find_parts
from mattekd.dataset.sources.mattes import open_mattes, stored_samples
from mattekd.errors import MattekdError, listing
from mattekd.media import index
from mattekd.media.footage import group_clips
from mattekd.media.frames import is_moving, open_frames
from mattekd.media.images import image_size
from mattekd.media.index import Clips, Listing
from mattekd.media.mattes import MatteReader

log = logging.getLogger(__name__)

Layers = dict[str, np.ndarray]
"""One frame's pixels by role: `pha`, and `fgr` and `img` where they are needed and there."""
Files = dict[str, list[str]]
"""For each role, the paths inside a set: of pictures, or of one video."""

_PLAIN_BACKGROUND = 128


@dataclass(frozen=True)
class ScoredFolder:
    """True mattes or predictions."""

    root: Path
    series: dict[str, Files]
    """Each video, and the pictures of each folder."""
    clips: dict[str, tuple[str, list[int]]]
    """For each clip or photograph, its series, and its places there unless it is all of it."""
    may_hold_ones: bool = True
    """Whether its mattes may be masks of 0 and 1."""

    @cached_property
    def reader(self) -> MatteReader:
        mattes = [each["pha"] for each in self.series.values() if _opened(self.root, each["pha"])]
        return MatteReader(stored_samples(Clips(self.root, mattes)), ones=self.may_hold_ones)

    def lacking(self, role: str) -> list[str]:
        return [name for name, files in self.series.items() if role not in files]

    def is_photograph(self, clip: str) -> bool:
        return len(self.clips[clip][1]) == 1

    def files(self, clip: str) -> Files:
        name, places = self.clips[clip]
        return {role: [own[p] for p in places] or own for role, own in self.series[name].items()}

    def read(
        self, clip: str, roles: Collection[str], numbers: range | None = None
    ) -> Iterator[tuple[str, Layers]]:
        """Yield each frame's name and pixels, for the matte and those of the roles it has.

        Where there is no `img`, the foreground on plain grey takes its place.
        """
        files = self.files(clip)
        on_grey = "img" in roles and "img" not in files
        layers = {
            role: Clips(self.root, [own])
            for role, own in files.items()
            if role in ("pha", *roles) or on_grey
        }
        numbers = numbers or range(layers["pha"].lengths[0])
        mattes = open_mattes(self.reader, layers.pop("pha").frames(0, numbers))
        sources = {
            role: open_frames(layer.frames(0, numbers), "RGB", mattes.size)
            for role, layer in layers.items()
        } | {"pha": mattes}
        for place, frame in enumerate(mattes.frames):
            pixels = {role: each.decode(each.frames[place], 1) for role, each in sources.items()}
            if on_grey:
                shown = (pixels["fgr"] - np.float32(_PLAIN_BACKGROUND)) * (pixels["pha"] / 255)
                pixels["img"] = (_PLAIN_BACKGROUND + shown).round().astype(np.uint8)
            yield frame.stem if isinstance(frame, Path) else str(frame.number), pixels


def find_truth(root: Path, roles: Collection[str], input_type: str = "auto") -> ScoredFolder:
    """List the mattes with their partners of these roles, and say what is left out."""
    truth = ScoredFolder(root, {}, {})
    for part in _scored_parts(root):
        for name, files in _series_in(root, part, roles).items():
            kind = _implied_kind(root, part, files) if input_type == "auto" else input_type
            truth.series[name] = files
            truth.clips.update(_clips_of(root, name, files, kind))
    return truth


def with_pictures(truth: ScoredFolder, root: Path, found: Listing, input_type: str) -> ScoredFolder:
    """Give true mattes the pictures of another folder, which pair with them by name."""
    paired = ScoredFolder(truth.root, {}, {})
    for name, partner in _partners(truth, root, found).items():
        mattes = truth.series[name]["pha"]
        pictures = _aligned(truth.root, mattes, root, found[partner])
        files = {"pha": mattes, "img": [str(root.absolute() / each) for each in pictures]}
        paired.series[partner] = files
        paired.clips.update(_clips_of(truth.root, partner, files, input_type))
    return paired


def find_predictions(root: Path, truth: ScoredFolder, roles: Collection[str]) -> ScoredFolder:
    """Return the predictions under the truth's names, and in its order."""
    parts = _scored_parts(root)
    found = {name: own for part in parts for name, own in _series_in(root, part, roles).items()}
    series = {
        name: {
            role: _aligned(truth.root, truth.series[name]["pha"], root, own)
            for role, own in found[partner].items()
        }
        for name, partner in _partners(truth, root, found).items()
    }
    # A prediction whose highest level is 1 is nearly empty, unless the truth is stored so too.
    return ScoredFolder(root, series, truth.clips, truth.reader.has_ones)


def files_in(root: Path) -> Iterator[Path]:
    """Yield all that belongs to a test set or to predictions, whether it is scored or not."""
    parts = find_parts(root) if root.is_dir() else []
    for folder in [folder for part in parts for folder in part.layers.values()] or [root]:
        if folder.is_dir():
            yield from (folder / file for file in index.list_files(folder))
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


def _series_in(root: Path, part: Part, roles: Collection[str]) -> dict[str, Files]:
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
    return {
        posixpath.normpath(f"{part.name}/{name}"): {
            role: _aligned(root, own, root, listings[role][partners[role][name]])
            for role in listings
        }
        for name, own in mattes.items()
    }


def _implied_kind(root: Path, part: Part, files: Files) -> str:
    """The layouts of the published sets say what their pictures are. Elsewhere, content does."""
    if part.holds_photographs:
        return "photos"
    # The benchmarks' layout is <subset>/<clip>/pha, alone or beside com/ or har/.
    if part.is_clip and ("img" in part.layers or ("/" in part.name and len(part.layers) == 1)):
        with suppress(MattekdError):  # Whoever reads the matte will report it.
            if len({image_size(root / file) for file in files["pha"]}) > 1:
                return "auto"
        return "frames"
    return "auto"


def _clips_of(root: Path, name: str, files: Files, kind: str) -> dict[str, tuple[str, list[int]]]:
    if kind == "frames" or any(is_moving(root / own[0]) for own in files.values()):
        return {name: (name, [])}
    pictures = files.get("img") or files.get("fgr") or files["pha"]
    clips = list(group_clips(root, pictures, kind).values())
    if len(clips) == 1 < len(pictures):
        return {name: (name, [])}
    places = {picture: place for place, picture in enumerate(pictures)}
    return {
        posixpath.normpath(f"{name}/{Path(own[0]).stem}"): (name, [places[each] for each in own])
        for own in clips
    }


def _partners(truth: ScoredFolder, root: Path, found: Mapping[str, object]) -> dict[str, str]:
    if len(found) == len(truth.series) == 1 and "." in (*found, *truth.series):
        return dict(zip(truth.series, found, strict=True))
    return index.partners(truth.root, truth.series, root, found)


def _aligned(first: Path, ours: list[str], second: Path, theirs: list[str]) -> list[str]:
    """Put pictures in the order of their partners. A video pairs by frame number."""
    if not (is_moving(first / ours[0]) or is_moving(second / theirs[0])):
        return index.paired_frames(first, ours, second, theirs)
    if (own := _opened(first, ours)) and (other := _opened(second, theirs)):
        index.require_same_lengths(own, other)
    return theirs


def _opened(root: Path, files: list[str]) -> Clips | None:
    try:
        return Clips(root, [files])
    except MattekdError:
        return None  # Whoever reads the video will report it.
