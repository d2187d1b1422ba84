"""Writing results. Each appears under its name only once all are whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mattekd.errors import MattekdError, first_line, require
from mattekd.media.colour import LIMITED_RANGE, SRGB, convert_gamut
from mattekd.media.images import Size
from mattekd.media.readers import Reader, TimedFrame, VideoReader
from mattekd.media.sound import Sound
from mattekd.storage import atomic
from mattekd.storage.outputs import MARK


class _Codec(NamedTuple):
    name: str
    pixels: str
    options: dict[str, str]
    quality: dict[str, str]
    """Used when no bit rate is given."""


# With the macroblock tree, this preset's files are nearly veryfast's size, in half the time.
_QUICK_X264 = {"preset": "superfast", "mbtree": "1", "rc-lookahead": "10"}
_H264 = _Codec("libx264", "yuv420p", _QUICK_X264, {"crf": "18"})
_VP9 = _Codec("libvpx-vp9", "yuv420p", {"cpu-used": "5", "row-mt": "1"}, {"crf": "24", "b": "0"})
_PRORES = _Codec("prores_ks", "yuva444p10le", {"profile": "4444"}, {})
CONTAINERS = {
    ".mp4": ("mp4", _H264, None),
    ".m4v": ("mp4", _H264, None),
    ".mkv": ("matroska", _H264, None),
    ".mov": ("mov", _H264, _PRORES),
    ".webm": ("webm", _VP9, _VP9._replace(pixels="yuva420p")),
}
"""By suffix: the format, its codec, and its codec with alpha."""
PICTURES = {".png": True, ".webp": True, ".tif": True, ".tiff": True, ".jpg": False, ".jpeg": False}
"""By suffix: whether it holds alpha."""
_LONGEST_SIDES = {".webp": 16383, ".jpg": 65500, ".jpeg": 65500} | dict.fromkeys(CONTAINERS, 16384)


class Writer(ABC):
    @abstractmethod
    def write(self, frame: TimedFrame) -> None:
        """Take grey, RGB or RGBA pixels."""

    def finish(self) -> None:  # noqa: B027
        """Write whatever is held back."""


class PictureWriter(Writer):
    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self._path, self._partial = path, cleanup.enter_context(atomic.staged(path))

    def write(self, frame: TimedFrame) -> None:
        atomic.save_picture(_picture(frame.pixels), self._partial, self._path)


class FolderWriter(Writer):
    def __init__(self, path: Path, outdated: list[Path], cleanup: ExitStack) -> None:
        self._partial = cleanup.enter_context(atomic.staged_folder(path, outdated))

    def write(self, frame: TimedFrame) -> None:
        file = self._partial / f"{frame.name}.png"
        atomic.save_picture(_picture(frame.pixels), file, file, compress_level=1)


class VideoWriter(Writer):
    """Keeps the source's time stamps, colour tags and sound. A matte has only the first."""

    def __init__(
        self, path: Path, source: Reader, mbps: float | None, is_matte: bool, cleanup: ExitStack
    ) -> None:
        self._av, self._path, self._source, self._mbps = require("av", "video"), path, source, mbps
        kind, *self._codecs = CONTAINERS[path.suffix.lower()]
        partial = cleanup.enter_context(atomic.staged(path))
        self._container = self._av.open(cleanup.enter_context(partial.open("w+b")), "w", kind)
        cleanup.callback(self._abandon)
        self._container.metadata["comment"] = MARK
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._stream: Any = None
        self._durations: dict[int, int] = {}
        self._sound = None
        self._colour = SRGB if is_matte else source.colour
        if not is_matte and isinstance(source, VideoReader):
            self._sound = Sound(source.path, source.start, cleanup)

    def write(self, frame: TimedFrame) -> None:
        with self._reporting():
            if self._stream is None:
                self._open(frame.pixels.shape)
            stream, time_base = self._stream, self._source.time_base
            picture = self._to_yuv(self._widened(frame) if self._colour.is_wide else frame.pixels)
            picture.pts, picture.time_base = round(frame.time / time_base), time_base
            self._durations[picture.pts] = round(frame.duration / time_base)
            self._mux(stream.encode(picture))
            if self._sound is not None:
                self._sound.copy_until(frame.time)

    def finish(self) -> None:
        with self._reporting():
            self._mux(self._stream.encode())
            if self._sound is not None:
                self._sound.copy_until(None)
            self._container.close()

    def _open(self, shape: tuple[int, ...]) -> None:
        height, width, channels = shape
        codec = self._codecs[channels == 4]
        assert codec is not None
        options = codec.options | ({} if self._mbps else codec.quality)
        self._stream = stream = self._container.add_stream(codec.name, self._source.rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, codec.pixels
        if codec is _H264 and (width % 2 or height % 2):
            encoder.pix_fmt = "yuv444p"  # Halved colour needs even sides.
        stream.time_base = encoder.time_base = self._source.time_base
        # In short bursts on all cores: one busy core would hold up all the network's threads.
        encoder.thread_type = "SLICE"
        if self._mbps:
            encoder.bit_rate = round(self._mbps * 1e6)
        colour = self._colour
        if codec is _PRORES:
            colour = colour._replace(color_range=LIMITED_RANGE)  # It has no full range.
        for tag, value in colour._asdict().items():
            setattr(encoder, tag, value)
        if self._sound is not None:
            self._sound.add_streams(self._container)

    def _to_yuv(self, pixels: np.ndarray) -> Any:
        encoder, modes = self._stream.codec_context, self._av.video.reformatter.Interpolation
        if pixels.shape[2] == 1:
            pixels = pixels.repeat(3, axis=2)
        formats = ("rgb24", "rgba") if pixels.dtype == np.uint8 else ("rgb48le", "rgba64le")
        picture = self._av.VideoFrame.from_numpy_buffer(pixels, formats[pixels.shape[2] == 4])
        for tag in ("colorspace", "color_primaries", "color_trc"):  # ProRes takes a frame's own.
            setattr(picture, tag, getattr(encoder, tag))
        return self._converter.reformat(
            picture,
            format=encoder.pix_fmt,
            interpolation=modes.BILINEAR | modes.ACCURATE_RND,
            dst_color_range=encoder.color_range,
            threads=0,
        )

    def _widened(self, frame: TimedFrame) -> np.ndarray:
        """Return a result in the source's colours. Solid pixels get back what sRGB cannot hold."""
        assert frame.original is not None
        assert frame.alpha is not None
        pixels = frame.pixels * np.uint16(257)
        colours = convert_gamut(pixels[..., :3], SRGB, self._colour).astype(np.float32)
        solid = np.clip(frame.alpha / np.float32(25.5) - 9, 0, 1)  # From an alpha of 0.9 on.
        pixels[..., :3] = colours + solid * (frame.original - colours)
        return pixels

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    def _abandon(self) -> None:
        with suppress(self._av.FFmpegError, OSError):
            self._container.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            cause = error.strerror or first_line(error)
            raise MattekdError(f"Cannot write {self._path}: {cause}.") from error


def require_fit(path: Path, size: Size) -> None:
    if max(size) > (longest := _LONGEST_SIDES.get(path.suffix.lower(), max(size))):
        raise MattekdError(
            f"{path} cannot hold {size[0]}×{size[1]} pixels: that format ends at {longest} a side. "
            "Write PNG instead."
        )


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
