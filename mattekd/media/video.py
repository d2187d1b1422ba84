"""Decoding frames of video files, through PyAV."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mattekd.errors import MattekdError, first_line, require
from mattekd.media.images import MOST_PIXELS, Channels, Size

_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".ts", ".wmv", ".flv", ".ogv", ".mxf", ".3gp"),
)
_SECONDS_WORTH_A_SEEK = 2
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class VideoFrame(NamedTuple):
    """The picture that a video shows after `number` periods of its mean frame rate."""

    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path} (frame {self.number})"


class Video:
    """The main picture stream of an open file."""

    def __init__(self, path: Path, container: Any) -> None:
        self.path, self.container = path, container
        streams = [
            s for s in container.streams.video if not s.disposition & s.disposition.attached_pic
        ]
        if not streams:
            raise MattekdError(f"{path} has no moving picture.")
        self.stream = streams[0]
        self.rate: Fraction = self.stream.average_rate or self.stream.guessed_rate or Fraction(25)
        self._start = (self.stream.start_time or 0) * self.stream.time_base
        self._aspect = self.stream.sample_aspect_ratio or 1
        self.decoder = self.stream.codec_context
        if self.decoder is None:
            raise MattekdError(f"Cannot read {path}: FFmpeg has no decoder for its picture.")
        if self.decoder.width * self.decoder.height > MOST_PIXELS:
            raise MattekdError(f"Cannot read {path}: its frames are too large.")
        av = require("av", "video")
        self._converter, modes = (
            av.video.reformatter.VideoReformatter(),
            av.video.reformatter.Interpolation,
        )
        # The quick conversion is up to two levels too dark, so a matte would never be solid.
        self._exactly = modes.AREA | modes.ACCURATE_RND | modes.FULL_CHR_H_INT
        tags = {key.lower(): value for key, value in self.stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and self.decoder.name in _ALPHA_DECODERS:
            # FFmpeg's own VP8 and VP9 decoders drop the alpha.
            self.decoder = av.CodecContext.create(_ALPHA_DECODERS[self.decoder.name], "r")

    def __len__(self) -> int:
        """Return the number of frames, from the header where it tells."""
        if self.stream.frames:
            return self.stream.frames
        return sum(packet.size > 0 for packet in self.container.demux(self.stream))

    def frames_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Yield each number with its decoded frame, in rising order. Past the end, the last."""
        shown = upcoming = None
        frames: Iterator[Any] = iter(())
        for number in sorted(set(numbers)):
            time = self._start + (number + Fraction(1, 2)) / self.rate
            if shown is None or (upcoming and time - upcoming.time > _SECONDS_WORTH_A_SEEK):
                frames = self._decode_from(time)
                shown, upcoming = next(frames), next(frames, None)
            while upcoming is not None and upcoming.time <= time:
                shown, upcoming = upcoming, next(frames, None)
            yield number, shown

    def upright_size(self, frame: Any) -> Size:
        """Return the size at which a player shows a frame."""
        size = round(frame.width * self._aspect), frame.height
        return size[::-1] if frame.rotation % 180 else size

    def decode(self, packet: Any) -> list[Any]:
        frames = self.decoder.decode(packet)
        for frame in frames:
            frame.time_base = self.stream.time_base
        return frames

    def pixels(self, frame: Any, channels: Channels, scale: float = 1) -> np.ndarray:
        """Return a decoded frame as a player shows it, (H, W, C) uint8, shrunk by `scale`."""
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if channels == "alpha" and not has_alpha:
            raise MattekdError(
                f"Cannot read {self.path}: it has no alpha channel, and there is no pha/ folder "
                "beside it."
            )
        sides = frame.width * self._aspect, frame.height
        width, height = (max(round(side * scale), 1) for side in sides)
        planar = channels == "RGB" or not has_alpha  # FFmpeg makes planes twice as fast.
        converted = self._converter.reformat(
            *(frame, width, height, "gbrp" if planar else "rgba"),
            interpolation=self._exactly,
            threads=1,
        )
        pixels = _merged_planes(converted) if planar else converted.to_ndarray()
        if channels == "alpha":
            pixels = pixels[..., 3:]
        elif channels != "RGB" and not has_alpha:
            pixels = pixels[..., 1:2]
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))

    def _decode_from(self, time: Fraction) -> Iterator[Any]:
        # A container with no index may land after the time, so go back until one does not.
        for margin in itertools.chain([0], (4**power for power in itertools.count())):
            target = time - margin
            self.container.seek(int(max(target, 0) / self.stream.time_base), stream=self.stream)
            self.decoder.flush_buffers()
            frames = (
                f for packet in self.container.demux(self.stream) for f in self.decode(packet)
            )
            first = next(frames, None)
            if first is not None and first.time is None:
                raise MattekdError(f"{self.path} has no time stamps. Put it in an MP4 or MKV.")
            if first is not None and (first.time <= time or target <= 0):
                return itertools.chain([first], frames)
            if target <= 0:
                break
        raise MattekdError(f"Cannot read {self.path}: no frame decodes.")


def _merged_planes(frame: Any) -> np.ndarray:
    green, blue, red = (
        np.ndarray((frame.height, frame.width), np.uint8, plane, strides=(plane.line_size, 1))
        for plane in frame.planes
    )
    return cv2.merge([red, green, blue])


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    av = require("av", "video")
    try:
        # As a local file only: FFmpeg reads a name with a colon as a protocol, and follows lists.
        options = {"protocol_whitelist": "file"}
        with av.open(f"file:{path}", options=options, metadata_errors="ignore") as container:
            yield Video(path, container)
    except av.FFmpegError as error:
        raise MattekdError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error


def is_video(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def count_frames(path: Path) -> int:
    with open_video(path) as video:
        return max(len(video), 1)
