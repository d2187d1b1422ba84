"""Labelled people, in any of the forms in which they come."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from mattekd.dataset.sources.identity import clip_id
from mattekd.dataset.sources.layouts import Part, find_parts, split_of, subfolder
from mattekd.dataset.sources.mattes import open_mattes, stored_samples
from mattekd.dataset.sources.split import Split
from mattekd.dataset.unreadable import readable_clips, readable_in
from mattekd.errors import MattekdError, listing
from mattekd.media import index
from mattekd.media.frames import Source, open_frames
from mattekd.media.images import Size
from mattekd.media.index import Clips
from mattekd.media.mattes import MatteReader

log = logging.getLogger(__name__)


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
        return [colour, self.mattes(clip, numbers, colour.size)]

    def mattes(self, clip: int, numbers: np.ndarray, size: Size) -> Source:
        if self.alpha is None:
            return open_frames(self.colour.frames(clip, numbers), "alpha", size)
        still = self.alpha.lengths[clip] == 1
        return open_mattes(self.reader, self.alpha.frames(clip, numbers), size, still)


def find_foregrounds(folder: Path, stills: bool) -> Foregrounds:
    """Recognise `fgr/` with `pha/`, `img/` with `pha/`, or files that carry their own alpha."""
    return _foregrounds(folder, _labelled_parts(folder), stills)


def find_splits(
    folder: Path,
    stills: bool,
    split: Split,
    with_validation: bool = True,
    smaller: Clips | None = None,
) -> tuple[Foregrounds, Foregrounds | None]:
    """Return the training and the validation people. With no `valid/`, some are held out.

    `smaller` may have the same clips at another size. Namesakes then count as one clip.
    """
    found = _split_parts(folder)
    people = _foregrounds(*found.get("train") or found[None], stills)
    namesakes = {_name(smaller, n): n for n in range(len(smaller))} if smaller else {}

    def id_of(clip: int) -> str:
        if smaller and (name := _name(people.colour, clip)) in namesakes:
            return clip_id(smaller, namesakes[name])
        return clip_id(people.colour, clip)

    wanted = None in found or ("valid" not in found and with_validation and not split.by_position)
    kept, held = split.divide("foregrounds", people.colour, wanted, id_of)
    valid = replace(people, clips=held) if len(held) else None
    if "valid" in found:
        valid = _foregrounds(*found["valid"], stills) if with_validation else None
    elif valid is None and with_validation and "test" in found and found["test"][1]:
        log.warning("Nothing is held out, so best-*.pth is chosen on the test set of %s.", folder)
        valid = _foregrounds(*found["test"], stills)
    return replace(people, clips=kept), valid


def _split_parts(folder: Path) -> dict[str | None, tuple[Path, list[Part]]]:
    """Return the folder and the parts of each split, or under None those of an undivided set."""
    if subfolder(folder, "train"):
        folders = {name: subfolder(folder, name) for name in ("train", "valid", "test")}
        if folders["valid"]:
            del folders["test"]
        return {name: (own, _labelled_parts(own)) for name, own in folders.items() if own}
    if subfolder(folder, "valid"):
        raise MattekdError(f"{folder} has a folder for validation, but no train/.")
    parts = _labelled_parts(folder)
    if not any(part.split == "train" for part in parts):
        return {None: (folder, parts)}
    found: dict[str | None, tuple[Path, list[Part]]] = {}
    for part in parts:  # As when an archive adds a folder.
        found.setdefault(part.split or "train", (folder, []))[1].append(part)
    return found


def _name(clips: Clips, clip: int) -> Path:
    file = clips.file(clip).relative_to(clips.root)
    return file.with_suffix("") if clips.is_one_file[clip] else file.parent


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
        colour, alpha = readable_in(folder, stills), None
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
    colour, alpha = readable_clips(*zip(roots, sides, strict=True))
    index.require_same_lengths(colour, alpha)
    return colour, alpha
