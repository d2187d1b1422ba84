"""The clips that an 8-bit export is calibrated on, and those that it is checked on."""

import itertools
import logging
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from mattekd.errors import MattekdError
from mattekd.inference.sources import look_like_frames, open_source
from mattekd.media import index
from mattekd.media.frames import is_moving
from mattekd.media.images import Size
from mattekd.media.readers import PictureReader, resized
from mattekd.ratios import default_ratio

log = logging.getLogger(__name__)

T = TypeVar("T")
Clip = list[np.ndarray]

_CLIPS = _PHOTOGRAPHS = 12
_FRAMES = 16
_SHOWINGS = 2  # Of a photograph, so that the states are not zero.
_SMALLEST_SIDE = 32
_RATE = Fraction(25)


class Footage(NamedTuple):
    calibrating: list[Clip]
    checking: list[Clip]


def read_footage(path: Path, size: Size | None) -> Footage:
    """Read a sample of a file or folder, at `size` or else at a long side of at most 512."""
    if not path.exists():
        raise MattekdError(f"--footage: {path} does not exist.")
    clips = []
    for files in _choose(path) if path.is_dir() else [[path]]:
        try:
            clips.append(_read(files, size))
        except MattekdError as error:
            log.warning("Leaving out %s. %s", files[0], error)
    if not clips:
        raise MattekdError(f"--footage: {path} holds no videos or pictures that can be used.")
    if len(clips) < 4:
        return Footage(clips, clips)
    return Footage([clip for n, clip in enumerate(clips) if n % 4 != 1], clips[1::4])


def _choose(folder: Path) -> list[list[Path]]:
    clips: list[list[Path]] = []
    photographs: list[list[Path]] = []
    for names in index.list_clips(folder, stills=False, is_clip=True).values():
        files = [folder / name for name in names]
        if is_moving(files[0]) or _are_frames(files):
            clips.append(files)
        else:
            photographs += [[file] for file in files]
    return _spread(clips, _CLIPS) + _spread(photographs, _PHOTOGRAPHS)


def _are_frames(files: list[Path]) -> bool:
    try:
        return look_like_frames(files)
    except MattekdError:  # A picture that cannot be read is reported if it is chosen.
        return False


def _spread(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _read(files: list[Path], size: Size | None) -> Clip:
    reader = (
        PictureReader(files[0].parent, files, None, _RATE, related=True)
        if len(files) > 1
        else open_source(files[0], None, _RATE)
    )
    clip = [_fitted(frame.pixels, size) for frame in itertools.islice(reader.frames(), _FRAMES)]
    return clip * _SHOWINGS if len(clip) == 1 else clip


def _fitted(pixels: np.ndarray, size: Size | None) -> np.ndarray:
    if size:
        return np.array(ImageOps.fit(Image.fromarray(pixels), size))
    height, width = pixels.shape[:2]
    scale = default_ratio((width, height))
    if min(width, height) * scale < _SMALLEST_SIDE:
        raise MattekdError(f"{width}×{height} pixels are too few, or too narrow.")
    return resized(pixels, (round(width * scale), round(height * scale)))
