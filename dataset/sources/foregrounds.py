"""Labelled people, in any of the forms in which they come."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from mattekd.dataset.sources.layouts import FOLDER_NAMES, Part, find_parts, split_of, subfolder
from mattekd.dataset.sources.mattes import open_mattes, stored_samples
from mattekd.errors import MattekdError, listing
from mattekd.media import index
from mattekd.media.frames import Source, open_frames
from mattekd.media.index import Clips
from mattekd.media.mattes import MatteReader

log = logging.getLogger(__name__)

HELD_OUT_EVERY = 10


@dataclass(frozen=True)
class Foregrounds:
    colour: Clips
    alpha: Clips | None
    """None if the colour files have it as a channel."""
    clean: bool
    """False for whole pictures, whose colour at a soft edge is mixed with their background's."""
    clips: np.ndarray
    """The numbers of the clips that are in use."""
    reader: MatteReader

    def open(self, clip: int, numbers: np.ndarray) -> list[Source]:
        """Return the colour and the alpha of these frames."""
        colour = open_frames(self.colour.frames(clip, numbers), "RGB")
        if self.alpha is None:
            return [colour, open_frames(colour.frames, "alpha", colour.size)]
        return [colour, open_mattes(self.reader, self.alpha.frames(clip, numbers), colour.size)]


def find_foregrounds(folder: Path, stills: bool) -> Foregrounds:
    """Recognise `fgr/` with `pha/`, `img/` with `pha/`, or files that carry their own alpha."""
    return _foregrounds(folder, _labelled_parts(folder), stills)


def find_splits(
    folder: Path, stills: bool, with_validation: bool = True
) -> tuple[Foregrounds, Foregrounds | None]:
    """Return the training and the validation people. With no `train/`, some are held out."""
    if train := subfolder(folder, "train"):
        valid = subfolder(folder, "valid") or subfolder(folder, "test")
        if valid is None or not with_validation:
            return find_foregrounds(train, stills), None
        if valid.name.lower() in FOLDER_NAMES["test"]:
            return find_foregrounds(train, stills), _test_split(valid, stills)
        return find_foregrounds(train, stills), find_foregrounds(valid, stills)
    if subfolder(folder, "valid"):
        raise MattekdError(f"{folder} has a folder for validation, but no train/.")
    parts = _labelled_parts(folder)
    if any(part.split == "train" for part in parts):  # As when an archive adds a folder.
        splits = {part.split for part in parts}
        aside = [p for p in parts if p.split == ("valid" if "valid" in splits else "test")]
        return (
            _foregrounds(folder, [p for p in parts if p.split in ("train", None)], stills),
            _foregrounds(folder, aside, stills) if aside and with_validation else None,
        )
    everyone = _foregrounds(folder, parts, stills)
    kept, held = hold_out(len(everyone.clips))
    return replace(everyone, clips=kept), replace(everyone, clips=held) if len(held) else None


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the numbers below `count`. Every tenth is for validation, from the fifth on."""
    held = np.arange(count) % HELD_OUT_EVERY == 4
    return np.flatnonzero(~held), np.flatnonzero(held)


def _test_split(folder: Path, stills: bool) -> Foregrounds | None:
    """Return a `test/` to validate on, unless it comes without labels."""
    if not (parts := _labelled_parts(folder)):
        return None
    log.warning("Validation uses %s, so best-*.pth is chosen on that test set.", folder)
    return _foregrounds(folder, parts, stills)


def _labelled_parts(folder: Path) -> list[Part]:
    """Return the parts with pictures and mattes. Files that carry their own alpha have none."""
    parts = find_parts(folder)
    if parts and parts[0].name == "." and parts[0].is_complete:
        return parts[:1]
    labelled = [part for part in parts if part.is_complete]
    for part in parts:
        if "pha" in part.layers and not part.is_complete and (labelled or part.name == "."):
            raise MattekdError(
                f"{folder / part.name} has {part.layers['pha'].name}/, but neither fgr/ nor img/ "
                "beside it."
            )
    if labelled and (others := [part.name for part in parts if not part.is_complete]):
        log.warning("In %s, these have no mattes and are left out: %s.", folder, listing(others))
    return labelled


def _foregrounds(folder: Path, parts: Sequence[Part], stills: bool) -> Foregrounds:
    clean = all("fgr" in part.layers for part in parts)
    if parts:
        colour, alpha = _paired(folder, parts, "fgr" if clean else "img", stills)
    else:
        colour, alpha = (index.stills_in if stills else index.clips_in)(folder), None
    if not len(colour):
        raise MattekdError(f"{colour.root} holds no images or videos.")
    reader = MatteReader(stored_samples(alpha) if alpha else ())
    return Foregrounds(colour, alpha, clean, np.arange(len(colour)), reader)


def _paired(folder: Path, parts: Sequence[Part], role: str, stills: bool) -> tuple[Clips, Clips]:
    roots = (parts[0].layers[role], parts[0].layers["pha"]) if len(parts) == 1 else (folder, folder)
    sides: tuple[list[list[str]], ...] = ([], [])
    for part in parts:
        if role not in part.layers:
            raise MattekdError(
                f"{folder / part.name} has foregrounds, but other parts of {folder} have only "
                "whole pictures. A set must be of one kind."
            )
        layers = part.layers[role], part.layers["pha"]
        is_split = split_of(PurePosixPath(part.name).name) is not None
        is_clip = part.is_clip and part.name != "." and not is_split
        files = index.paired_files(*layers, stills or part.holds_photographs, is_clip)
        for side, root, layer, clips in zip(sides, roots, layers, files, strict=True):
            prefix = "" if layer == root else f"{layer.relative_to(root)}/"
            side.extend([prefix + name for name in clip] for clip in clips)
    pair = Clips(roots[0], sides[0]), Clips(roots[1], sides[1])
    index.require_same_lengths(*pair)
    return pair
