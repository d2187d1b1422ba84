"""The side-by-side video: the start of a few clips, so that its size has a limit."""

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mattekd.errors import require
from mattekd.evaluation.comparison.selection import Clip
from mattekd.media.footage import spread
from mattekd.media.images import Size

_MOST_CLIPS, _MOST_FRAMES = 6, 60
_WIDTH = 1024
_TICK = Fraction(1, 1000)
_GREEN, _DARK = (120, 255, 155), (17, 24, 39)
_BT709 = 1


class SideBySideVideo:
    """A grid: the picture, and then the picture on green by each matte."""

    def __init__(self, clips: Sequence[Clip], size: Size, panels: int) -> None:
        self._av = require("av", "video")
        shown = spread([clip for clip in clips if clip.length > 1] or clips, _MOST_CLIPS)
        self._frames = dict.fromkeys(shown, 0)
        self.columns = 4 if size[0] <= size[1] or panels > 6 else 2
        self.rows = -(-panels // self.columns)
        width = _WIDTH // self.columns
        self._tile = width, 2 * round(width * np.clip(size[1] / size[0], 0.25, 2) / 2)
        self.chapters: list[tuple[str, float]] = []
        """Each clip's name, and the second at which it starts."""
        self._file, self._time = io.BytesIO(), Fraction(0)
        self._container = self._av.open(self._file, "w", "mp4")
        options = {"preset": "veryfast", "crf": "23", "bf": "0"}
        self._stream = stream = self._container.add_stream("libx264", 25, options)
        encoder = stream.codec_context
        encoder.width, encoder.height = _WIDTH, self.rows * self._tile[1]
        encoder.pix_fmt, encoder.colorspace = "yuv420p", _BT709
        stream.time_base = encoder.time_base = _TICK
        self._last: Any = None

    def add(self, clip: Clip, picture: np.ndarray, mattes: list[np.ndarray]) -> None:
        if self._frames.get(clip, _MOST_FRAMES) >= _MOST_FRAMES:
            return
        self._frames[clip] += 1
        if self._frames[clip] == 1:
            self.chapters.append((clip.name, float(self._time)))
        source = Image.fromarray(picture)
        green = Image.new("RGB", source.size, _GREEN)
        cutouts = (Image.composite(source, green, Image.fromarray(m[..., 0])) for m in mattes)
        sheet = Image.new("RGB", (_WIDTH, self.rows * self._tile[1]), _DARK)
        for place, panel in enumerate([source, *cutouts]):
            row, column = divmod(place, self.columns)
            tile = ImageOps.pad(panel, self._tile, Image.Resampling.BILINEAR, _DARK)
            sheet.paste(tile, (column * self._tile[0], row * self._tile[1]))
        frame = self._av.VideoFrame.from_image(sheet)
        self._last = frame.reformat(format="yuv420p", dst_colorspace="ITU709")
        self._show_last()
        self._time += max(1 / clip.rate, _TICK) if clip.length > 1 else 1

    def finish(self) -> bytes:
        """Return an MP4 file, or nothing if none of the chosen clips could be read."""
        if self._last is None:
            return b""
        self._show_last()  # Again, so that it lasts as long as the others.
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()

    def _show_last(self) -> None:
        self._last.pts, self._last.time_base = int(self._time / _TICK), _TICK
        self._container.mux(self._stream.encode(self._last))
