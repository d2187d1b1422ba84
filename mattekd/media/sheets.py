"""Contact sheets: rows of small pictures, each row under a caption."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

_TILE_HEIGHT = 180
_WIDEST_TILE = 4 * _TILE_HEIGHT
_CAPTION_HEIGHT = 22
_GAP = 4


def tile(picture: np.ndarray) -> np.ndarray:
    """Scale a picture or a matte, (H, W, C) uint8, to a row's height, in RGB."""
    width = min(max(picture.shape[1] * _TILE_HEIGHT // picture.shape[0], 1), _WIDEST_TILE)
    small = np.atleast_3d(cv2.resize(picture, (width, _TILE_HEIGHT), interpolation=cv2.INTER_AREA))
    return small.repeat(3 // small.shape[2], axis=2)


def contact_sheet(rows: Sequence[tuple[str, Sequence[np.ndarray]]]) -> Image.Image:
    """Draw each caption above its pictures."""
    font, pitch = ImageFont.load_default(14), _CAPTION_HEIGHT + _TILE_HEIGHT
    tiles = [[Image.fromarray(tile(picture)) for picture in pictures] for _, pictures in rows]
    width = max(
        *(int(font.getlength(caption)) + 2 * _GAP for caption, _ in rows),
        *(sum(each.width + _GAP for each in row) for row in tiles),
    )
    sheet = Image.new("RGB", (width, pitch * len(rows)), "white")
    for number, ((caption, _), row) in enumerate(zip(rows, tiles, strict=True)):
        left, top = 0, number * pitch
        ImageDraw.Draw(sheet).text((_GAP, top + 3), caption, "black", font)
        for each in row:
            sheet.paste(each, (left, top + _CAPTION_HEIGHT))
            left += each.width + _GAP
    return sheet
