"""Reading a video, an animation or pictures from start to end, with the time of each frame."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mattekd.errors import MattekdError
from mattekd.media.animation import open_animation
from mattekd.media.colour import ColourTags
from mattekd.media.images import Size, image_size, read_image
from mattekd.media.timeline import Timeline
from mattekd.media.video import open_video

log = logging.getLogger(__name__)

_FINE_TIME_BASE = Fraction(1, 60_000)
_WITHOUT_DISPLAY_TIMES = ("avi", "asf")


class TimedFrame(NamedTuple):
    pixels: np.ndarray
    """(H, W, C) uint8, upright."""
    name: str
    time: Fraction
    duration: Fraction
    original: np.ndarray | None = None
    """Of HDR or wide-gamut video, the frame in its own colours, (H, W, 3) uint16."""
    alpha: np.ndarray | None = None
    """Of a result, the matte, (H, W, 1) uint8."""


class Reader(ABC):
    path: Path
    rate: Fraction
    length: int
    size: Size
    """Of the first frame."""
    time_base: Fraction
    colour = ColourTags()
    related = True
    """Whether each frame follows from the one before."""
    left_out: tuple[Path, ...] = ()

    @abstractmethod
    def frames(self) -> Iterator[TimedFrame]: ...

    def files(self) -> list[Path]:
        return [self.path]

    def names(self) -> list[str]:
        """Return what each frame is called in a folder of results."""
        return [f"{number:04d}" for number in range(self.length)]

    def leave_out(self, name: str, error: MattekdError) -> None:
        """Go on without one photograph of several. A clip needs all its frames."""
        if self.related or self.length == 1:
            raise error
        file = self.files()[self.names().index(name)]
        log.warning("%s is left out. %s", file, error)
        self.left_out += (file,)


class VideoReader(Reader):
    def __init__(self, path: Path, size: Size | None) -> None:
        with open_video(path) as video:
            stream = video.track.stream
            self.path, self.length, self.size = path, video.index.length, size or video.size
            self.rate = stream.guessed_rate or stream.average_rate or Fraction(25)
            self.time_base, self.colour = stream.time_base, video.index.colour
            self.start = Fraction(video.track.container.start_time or 0, 10**6)

    def frames(self) -> Iterator[TimedFrame]:
        with open_video(self.path) as video:
            track, timeline = video.track, Timeline(video.index.parts)
            by_decoding_time = track.container.format.name in _WITHOUT_DISPLAY_TIMES
            origin, time, end = self.start, -self.time_base, Fraction(0)
            for number, frame in enumerate(track.decode(map(timeline.restamp, track.packets()))):
                stamp = frame.dts if by_decoding_time else frame.pts
                if number == 0 and by_decoding_time and stamp is not None:
                    # The decoder holds back the first frames, for B-frames to overtake them.
                    origin += (stamp - (track.stream.start_time or 0)) * self.time_base
                stated = end if stamp is None else stamp * self.time_base - origin
                time = max(stated, time + self.time_base)
                duration = frame.duration * self.time_base or 1 / self.rate
                end = time + duration
                pixels = resized(video.pixels(frame, "RGB"), self.size)
                own = resized(video.original(frame), self.size) if self.colour.is_wide else None
                yield TimedFrame(pixels, f"{number:04d}", time, duration, own)
        if (decoded := number + 1) != self.length:
            raise MattekdError(f"{self.path} is damaged: {decoded} of {self.length} frames decode.")


class AnimationReader(Reader):
    time_base = _FINE_TIME_BASE

    def __init__(self, path: Path, size: Size | None) -> None:
        with open_animation(path) as animation:
            self.path, self.length, self.size = path, len(animation), size or animation.size
            self.rate = 1 / animation.seconds(next(animation.frames_at([0]))[1])

    def frames(self) -> Iterator[TimedFrame]:
        time = Fraction(0)
        with open_animation(self.path) as animation:
            for number, frame in animation.frames_at(range(self.length)):
                pixels = resized(animation.pixels(frame, "RGB"), self.size)
                yield TimedFrame(pixels, f"{number:04d}", time, animation.seconds(frame))
                time += animation.seconds(frame)


class PictureReader(Reader):
    def __init__(
        self, path: Path, files: list[Path], size: Size | None, rate: Fraction, related: bool
    ) -> None:
        self.path, self.rate, self.time_base, self.related = path, rate, 1 / rate, related
        self.length, self._files, self._size = len(files), files, size
        self.size = size or image_size(files[0])

    def frames(self) -> Iterator[TimedFrame]:
        required = self.size if self.related and not self._size else None
        for number, (file, name) in enumerate(zip(self._files, self.names(), strict=True)):
            try:
                pixels = resized(read_image(file, "RGB", required), self._size)
            except MattekdError as error:
                self.leave_out(name, error)
            else:
                yield TimedFrame(pixels, name, number * self.time_base, self.time_base)

    def files(self) -> list[Path]:
        return self._files

    def names(self) -> list[str]:
        stems = [file.stem for file in self._files]
        differ = len({stem.casefold() for stem in stems}) == self.length
        return stems if differ else [file.name for file in self._files]


def resized(pixels: np.ndarray, size: Size | None) -> np.ndarray:
    if size is None or size == pixels.shape[1::-1]:
        return pixels
    shrinks = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)
