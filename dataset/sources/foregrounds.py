"""Labelled people, in any of the forms in which they come."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mattekd.dataset.sources import index
from mattekd.dataset.sources.index import Clips
from mattekd.dataset.sources.mattes import open_mattes, stored_samples
from mattekd.errors import MattekdError
from mattekd.media.frames import Source, open_frames
from mattekd.media.mattes import MatteReader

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
    fgr, img, pha = (index.subfolder(folder, role) for role in ("fgr", "img", "pha"))
    pictures = fgr or img
    if pha and not pictures:
        raise MattekdError(f"{folder} has {pha.name}/, but neither fgr/ nor img/ beside it.")
    alpha = None
    if pha and pictures:
        colour, alpha = index.paired(pictures, pha, stills)
    else:
        colour = (index.stills_in if stills else index.clips_in)(folder)
    if not len(colour):
        raise MattekdError(f"{colour.root} holds no images or videos.")
    reader = MatteReader(stored_samples(alpha) if alpha else ())
    return Foregrounds(colour, alpha, not (pha and not fgr), np.arange(len(colour)), reader)


def find_splits(
    folder: Path, stills: bool, with_validation: bool = True
) -> tuple[Foregrounds, Foregrounds | None]:
    """Return the training and the validation people. With no `train/`, some are held out."""
    if train := index.subfolder(folder, "train"):
        valid = index.subfolder(folder, "valid") if with_validation else None
        return find_foregrounds(train, stills), find_foregrounds(valid, stills) if valid else None
    if index.subfolder(folder, "valid"):
        raise MattekdError(f"{folder} has a folder for validation, but no train/.")
    everyone = find_foregrounds(folder, stills)
    kept, held = hold_out(len(everyone.clips))
    return replace(everyone, clips=kept), replace(everyone, clips=held) if len(held) else None


def hold_out(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the numbers below `count`. Every tenth is for validation, from the fifth on."""
    held = np.arange(count) % HELD_OUT_EVERY == 4
    return np.flatnonzero(~held), np.flatnonzero(held)
