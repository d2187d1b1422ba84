"""The clips that an 8-bit export is calibrated on, and those that it is checked on."""

import logging

import numpy as np
from PIL import Image, ImageOps

from mattekd.dataset.sources.pieces import frames_in
from mattekd.errors import MattekdError
from mattekd.media.footage import Excerpt, Footage, Piece, sample
from mattekd.media.images import Size
from mattekd.ratios import default_ratio, require_enough_pixels

log = logging.getLogger(__name__)

Clip = list[np.ndarray]

_FRAMES = 16
_SHOWINGS = 2  # Of a photograph, so that the states are not zero.


def read_footage(
    excerpt: Excerpt, size: Size | None, count: int = 12
) -> tuple[list[Clip], list[Clip]]:
    """Read so many runs, and as many photographs, from all over the excerpt.

    Every fourth is set aside for the check.
    """
    footage, pieces = excerpt
    moving = [piece for piece in pieces if len(piece.numbers) > 1]
    still = [piece for piece in pieces if len(piece.numbers) == 1]
    frames = min(frames_in(moving) // 2, _FRAMES)  # One short clip gives two runs.
    clips = []
    for piece in sample(moving, count, frames) + sample(still, count, 1):
        try:
            clips.append(_read(footage, piece, size))
        except MattekdError as error:
            log.warning("Leaving out %s. %s", footage.names[piece.clip], error)
    if not clips:
        raise MattekdError("--footage holds no pictures or videos that can be used.")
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
