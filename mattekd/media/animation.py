"""Animated GIF, PNG, WebP and AVIF files, through Pillow."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mattekd.errors import MattekdError
from mattekd.media.images import Channels, image_pixels, is_animated, open_image, upright_size

_SUFFIXES = (".gif", ".png", ".apng", ".webp", ".avif")
# Browsers show a frame of 10 ms or less for 100 ms.
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100


class Animation:
    """An open file, with the methods of `Video` that read frames by number."""

    def __init__(self, path: Path, image: Any) -> None:
        self._path, self._image, self.size = path, image, upright_size(image)
        # A PNG may begin with a picture for viewers that cannot animate.
        self._first = int(image.info.get("default_image", False))

    def __len__(self) -> int:
        return self._image.n_frames - self._first

    def frames_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Image.Image]]:
        """Yield each number with its frame, in rising order."""
        for number in sorted(set(numbers)):
            self._image.seek(self._first + number)
            yield number, ImageOps.exif_transpose(self._image)

    def pixels(self, frame: Image.Image, channels: Channels, scale: float = 1) -> np.ndarray:
        """Return a frame at full size, since Pillow gains nothing from a smaller `scale`."""
        try:
            return image_pixels(frame, channels, self._path)
        except ValueError as error:
            raise MattekdError(f"Cannot read {self._path}: {error}.") from error

    @staticmethod
    def seconds(frame: Image.Image) -> Fraction:
        milliseconds = frame.info.get("duration", 0)
        shown = milliseconds if milliseconds > _TOO_SHORT_MS else _DEFAULT_MS
        return Fraction(shown / 1000).limit_denominator(30_000)


@contextmanager
def open_animation(path: Path) -> Iterator[Animation]:
    with open_image(path) as image:
        yield Animation(path, image)


def is_animation(path: Path) -> bool:
    if not path.name.lower().endswith(_SUFFIXES):
        return False
    try:
        with open_image(path) as image:
            return is_animated(image)
    except MattekdError:
        return False  # Whatever reads it as a picture will report it.
