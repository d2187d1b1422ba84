"""The clips that an 8-bit export is calibrated on, and those that it is checked on."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mattekd.errors import MattekdError, blaming
from mattekd.media.footage import Footage, Piece
from mattekd.media.images import Size
from mattekd.ratios import default_ratio, require_enough_pixels

log = logging.getLogger(__name__)

Clip = list[np.ndarray]

_RUNS = _PHOTOGRAPHS = 12
_FRAMES = 16
_SHOWINGS = 2  # Of a photograph, so that the states are not zero.


def read_footage(path: Path, size: Size | None) -> tuple[list[Clip], list[Clip]]:
    """Read runs from all over the footage, and set every fourth aside for the check."""
    with blaming("--footage: "):
        footage = Footage(path)
    moving, still = (np.flatnonzero(each) for each in (footage.lengths > 1, footage.lengths == 1))
    frames = min(int(footage.lengths[moving].sum()) // 2, _FRAMES)  # One short clip gives two.
    pieces = footage.sample(moving.tolist(), _RUNS, frames)
    clips = []
    for piece in pieces + footage.sample(still.tolist(), _PHOTOGRAPHS, 1):
        try:
            clips.append(_read(footage, piece, size))
        except MattekdError as error:
            log.warning("Leaving out %s. %s", footage.names[piece.clip], error)
    if not clips:
        raise MattekdError(f"--footage: {path} holds no pictures or videos that can be used.")
    return [clip for number, clip in enumerate(clips) if number % 4 != 1], clips[1::4] or clips


def _read(footage: Footage, piece: Piece, size: Size | None) -> Clip:
    """Scale to cover `size` and crop, or else shrink to a long side of 512."""
    if size:
        clip = [np.array(ImageOps.fit(Image.fromarray(f), size)) for f in footage.read(piece)]
    else:
        width, height = own = footage.size(piece.clip)
        require_enough_pixels(own, scale := default_ratio(own))
        clip = list(footage.read(piece, (round(width * scale), round(height * scale))))
    return clip * _SHOWINGS if len(clip) == 1 else clip
