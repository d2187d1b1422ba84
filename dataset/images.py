"""Decoding image files to 8-bit arrays (H, W, C)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mattekd.errors import MattekdError, first_line

Size = tuple[int, int]
"""Width and height, as Pillow and OpenCV order them."""
Channels = Literal["RGB", "L"]


def image_size(path: Path) -> Size:
    """Return the upright size of an image, from its header."""
    with _opened(path) as image:
        return _upright_size(image)


def read_image(path: Path, channels: Channels, size: Size, scale: float = 1) -> np.ndarray:
    """Decode an image that must have this size, upright, at no less than `scale` times it."""
    with _opened(path) as image:
        if (found := _upright_size(image)) != size:
            raise MattekdError(
                f"{path} is {found[0]}×{found[1]}, but the images that it goes with are "
                f"{size[0]}×{size[1]}."
            )
        # JPEG can skip detail while decoding. A factor that left a remainder would shift the image.
        width, height = image.size
        factor = next(
            (f for f in (8, 4, 2) if f * scale <= 1 and width % f == 0 and height % f == 0), 1
        )
        image.draft(channels, (width // factor, height // factor))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them.
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        return np.atleast_3d(
            np.asarray(image if image.mode == channels else image.convert(channels))
        )


def decoder(channels: Channels, size: Size) -> Callable[[Path, float], np.ndarray]:
    """Return `read_image` for the frames of one clip."""
    return lambda path, scale: read_image(path, channels, size, scale)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise MattekdError(f"Cannot read {path}: it is damaged, or is not an image.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error


def _upright_size(image: Image.Image) -> Size:
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size
