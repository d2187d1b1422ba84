"""Decoding image files to 8-bit arrays (H, W, C)."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mattekd.errors import MattekdError, first_line
from mattekd.media.colour import in_srgb
from mattekd.media.mattes import GREY_TOLERANCE, MatteReader

Size = tuple[int, int]
"""Width and height, as Pillow and OpenCV order them."""
Channels = Literal["RGB", "matte", "stored", "alpha", "labels"]
"""Colour; a matte that belongs to no set; a matte's pixels as they are, for a `MatteReader`; the
alpha channel; or a mask's numbers as they are."""

MOST_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".apng", ".bmp"),
    *(".webp", ".tif", ".tiff", ".avif", ".gif"),
)
_GIF_PADDING = 512


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def image_size(path: Path) -> Size:
    """Return the upright size of an image, from its header."""
    with open_image(path) as image:
        return upright_size(image)


def read_image(
    path: Path, channels: Channels, size: Size | None = None, scale: float = 1
) -> np.ndarray:
    """Decode an image that must have this size, upright, at no less than `scale` times it."""
    with open_image(path) as image:
        require_size(path, upright_size(image), size)
        if is_animated(image):
            raise ValueError("it is an animation, where one picture is needed")
        # JPEG can skip detail while decoding. A factor that left a remainder would shift the image.
        width, height = image.size
        factor = next(
            (f for f in (8, 4, 2) if f * scale <= 1 and width % f == 0 and height % f == 0), 1
        )
        image.draft("RGB" if channels == "RGB" else "L", (width // factor, height // factor))
        ImageOps.exif_transpose(image, in_place=True)
        return image_pixels(image, channels, path)


def image_pixels(image: Image.Image, channels: Channels, path: Path) -> np.ndarray:
    match channels:
        case "RGB":
            pixels = _srgb(image)
        case "stored":
            pixels = _stored(image)
        case "matte":
            stored = np.atleast_3d(_stored(image))
            pixels = MatteReader([stored])(stored, path)
        case "alpha":
            pixels = _alpha(image)
        case "labels":
            pixels = _labels(image)
    return np.atleast_3d(pixels)


def is_animated(image: Image.Image) -> bool:
    # The further pictures of a JPEG or a TIFF are previews, depth maps or pages.
    return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)


def require_size(name: object, found: Size, size: Size | None) -> None:
    if size is not None and size != found:
        raise MattekdError(
            f"{name} is {found[0]}×{found[1]}, but the images that it goes with are "
            f"{size[0]}×{size[1]}."
        )


def _srgb(image: Image.Image) -> np.ndarray:
    if (profile := image.info.get("icc_profile")) and image.mode not in ("RGB", "L", "CMYK"):
        is_grey = Image.getmodebase(image.mode) == "L"
        image = Image.fromarray(_colour(image)).convert("L" if is_grey else "RGB")
        image.info["icc_profile"] = profile
    return _colour(in_srgb(image))


def _colour(image: Image.Image) -> np.ndarray:
    if _is_deep(image):
        image = Image.fromarray(_to_8_bits(image))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _alpha(image: Image.Image) -> np.ndarray:
    if not image.has_transparency_data:
        raise ValueError("it has no alpha channel, and there is no pha/ folder beside it")
    return np.asarray(image.convert("RGBA").getchannel("A"))


def _stored(image: Image.Image) -> np.ndarray:
    """Return grey levels of any depth, RGB or RGBA."""
    if _is_deep(image):
        return np.asarray(image)
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    if image.mode == "P":
        colours = np.asarray(image.convert("RGB"))
        if 2 * (np.ptp(colours, axis=2) > GREY_TOLERANCE).sum() > colours.any(axis=2).sum():
            return (np.asarray(image) > 0) * np.uint8(255)  # Objects by number, as in DAVIS.
    return np.asarray(image.convert("L" if image.mode in ("L", "1", "P") else "RGB"))


def _labels(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", "P") or image.mode.startswith("I"):
        return np.asarray(image)
    colours = _colour(image)
    if np.ptp(colours, axis=2).any():
        raise ValueError("it has colours, where numbered labels need a grey or a palette image")
    return colours[..., 0]


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_8_bits(image: Image.Image) -> np.ndarray:
    """Scale values of 16 or 32 bits, which Pillow would clip."""
    values = np.nan_to_num(np.asarray(image))
    top = values.max()
    white = 255 if top == 255 or image.mode == "F" else 65535
    if image.mode == "F" and top < 2:
        white = 1
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    too_large = f"it has more than {MOST_PIXELS // 10**6} million pixels"
    try:
        # Pillow's warnings are of its own size limit, and of metadata that we do not need.
        with warnings.catch_warnings(action="ignore"):
            Image.init()
            known = [name for name in _FORMATS if name in Image.OPEN]
            # Given a name, Pillow would map a raw TIFF into memory, and lose its orientation.
            with path.open("rb") as file, Image.open(file, formats=known) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise ValueError(too_large)
                if image.format == "GIF" and not _has_gif_trailer(path):
                    raise ValueError("it is cut off")
                yield image
    except Image.DecompressionBombError as error:
        raise MattekdError(f"Cannot read {path}: {too_large}.") from error
    except (Image.UnidentifiedImageError, IndexError, struct.error, RuntimeError) as error:
        raise MattekdError(f"Cannot read {path}: it is damaged, or is not an image.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error


def _has_gif_trailer(path: Path) -> bool:
    """A GIF states no length, and Pillow takes one that ends between two frames for whole."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _GIF_PADDING, 0))
        return b"\0;" in file.read()


def upright_size(image: Image.Image) -> Size:
    # A PNG's own method would decode it all, in case its EXIF came last.
    exif = Image.Image.getexif(image)
    on_its_side = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side and image.format != "TIFF" else image.size
