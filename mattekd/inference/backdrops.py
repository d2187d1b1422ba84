"""What goes behind the person."""

import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageOps

from mattekd.errors import MattekdError
from mattekd.inference.sources import open_source
from mattekd.media.images import Size
from mattekd.media.readers import Reader, TimedFrame
from mattekd.paths import user_path

GREEN = "#78ff9b"


class Backdrop:
    """A colour, a picture, or a video or a folder of frames that plays in a loop."""

    def __init__(self, description: str, foreground: Reader) -> None:
        """`foreground` gives the frame rate of a folder."""
        self.files: list[Path] = []
        self._fitted: np.ndarray | None = None
        if (path := user_path(description)).exists():
            self._source = open_source(path, None, foreground.rate)
            self.files = self._source.files()
            self._frames = self._looped()
            self._shown = next(self._frames)
            self._upcoming = next(self._frames) if self._source.length > 1 else None
            return
        try:
            numbers = re.fullmatch(r"\d+ *, *\d+ *, *\d+", description)
            colour = ImageColor.getcolor(f"rgb({description})" if numbers else description, "RGB")
            if max(np.ravel(colour)) > 255:
                raise ValueError
        except ValueError:
            raise MattekdError(
                f"--background: '{description}' is not a file, or a colour such as white, #00b140 "
                "or 0,177,64."
            ) from None
        self._shown = TimedFrame(np.array([[colour]], np.uint8), "", Fraction(0), Fraction(1))
        self._upcoming = None

    def at(self, time: Fraction, size: Size) -> np.ndarray:
        """Return the picture, cropped to fill the size. Times must not fall."""
        while self._upcoming is not None and self._upcoming.time <= time + Fraction(1, 1000):
            self._shown, self._upcoming, self._fitted = self._upcoming, next(self._frames), None
        picture = self._shown.pixels
        if self._fitted is None or self._fitted.shape[1::-1] != size:
            self._fitted = np.asarray(ImageOps.fit(Image.fromarray(picture), size))
        return self._fitted

    def _looped(self) -> Iterator[TimedFrame]:
        offset = Fraction(0)
        while True:
            for frame in self._source.frames():
                yield frame._replace(time=offset + frame.time)
            offset += frame.time + frame.duration
