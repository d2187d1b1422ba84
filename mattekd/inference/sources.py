"""What is to be matted: a video, a folder of frames, or photographs."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mattekd.dataset.sources import index
from mattekd.errors import MattekdError
from mattekd.media.images import Size, image_size, read_image
from mattekd.media.video import is_video, open_video

log = logging.getLogger(__name__)

_SECONDS_OF_SLACK = Fraction(1, 2)
_COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
_BT709 = dict.fromkeys(_COLOUR_TAGS, 1)


class Frame(NamedTuple):
    pixels: np.ndarray
    """(H, W, C) uint8, upright."""
    name: str
    time: Fraction
    duration: Fraction


class Source(ABC):
    path: Path
    rate: Fraction
    length: int
    """The number of frames, as far as can be told beforehand."""
    size: Size
    """Of the first frame."""
    time_base: Fraction
    colour = _BT709
    related = True
    """Whether each frame follows from the one before."""

    @abstractmethod
    def frames(self) -> Iterator[Frame]: ...


class VideoSource(Source):
    def __init__(self, path: Path, size: Size | None) -> None:
        self.path = path
        with open_video(path) as video:
            self.rate, self.time_base = (
                video.stream.guessed_rate or video.rate,
                video.stream.time_base,
            )
            self.start = Fraction(video.container.start_time or 0, 10**6)
            self.length = len(video)
            _, first = next(video.frames_at([0]))
            self.size = size or video.upright_size(first)
            if not (first.format.is_rgb or first.format.has_palette):
                self.colour = {tag: int(getattr(first, tag)) for tag in _COLOUR_TAGS}

    def frames(self) -> Iterator[Frame]:
        with open_video(self.path) as video:
            reached, number, time = Fraction(0), 0, Fraction(-1)
            for packet in video.container.demux():
                if packet.pts is not None:
                    reached = max(reached, (packet.pts + (packet.duration or 0)) * packet.time_base)
                for frame in video.decode(packet) if packet.stream is video.stream else ():
                    time = max(self._time_of(frame, time), time + self.time_base)
                    duration = frame.duration * self.time_base or 1 / self.rate
                    pixels = _resized(video.pixels(frame, "RGB"), self.size)
                    yield Frame(pixels, f"{number:04d}", time, duration)
                    number += 1
            promised = Fraction(video.container.duration or 0, 10**6)
        if reached < promised - _SECONDS_OF_SLACK - 1 / self.rate:
            raise MattekdError(
                f"{self.path} is cut off: it ends after {float(reached):.1f} of its "
                f"{float(promised):.1f} seconds."
            )

    def _time_of(self, frame: Any, before: Fraction) -> Fraction:
        if frame.pts is None:
            return before + 1 / self.rate
        return max(frame.pts * self.time_base - self.start, Fraction(0))


class PictureSource(Source):
    def __init__(
        self, path: Path, files: list[Path], size: Size | None, rate: Fraction, related: bool
    ) -> None:
        self.path, self.rate, self.time_base, self.related = path, rate, 1 / rate, related
        self.length, self._files, self._size = len(files), files, size
        self.size = size or image_size(files[0])

    def frames(self) -> Iterator[Frame]:
        required = self.size if self.related and not self._size else None
        stems_differ = len({file.stem for file in self._files}) == self.length
        for number, file in enumerate(self._files):
            pixels = _resized(read_image(file, "RGB", required), self._size)
            name = file.stem if stems_differ else file.name
            yield Frame(pixels, name, number * self.time_base, self.time_base)


def open_source(path: Path, size: Size | None, rate: Fraction, kind: str = "auto") -> Source:
    """`kind` says whether a folder holds `frames` or `photos`."""
    if not path.exists():
        raise MattekdError(f"{path} does not exist.")
    if not path.is_dir():
        if index.is_image(path.name) and not _is_animated(path):
            return PictureSource(path, [path], size, rate, related=False)
        return VideoSource(path, size)
    names = (files[0] for files in index.list_clips(path, stills=True).values())
    files = [path / name for name in names if "/" not in name and not is_video(name)]
    if not files:
        raise MattekdError(f"{path} holds no pictures.")
    related = kind == "frames"
    if kind == "auto":
        related = _look_like_frames(files)
        taken_as = "the frames of one clip" if related else "unrelated photographs"
        log.info("Taking the %d pictures as %s. --input-type overrules that.", len(files), taken_as)
    return PictureSource(path, files, size, rate, related)


def _is_animated(path: Path) -> bool:
    return path.suffix.lower() == ".gif"


def _look_like_frames(files: list[Path]) -> bool:
    """Frames are numbered, have one size, and mostly resemble the next one."""
    if len(files) < 2 or len({re.sub(r"\d+", "0", file.name) for file in files}) > 1:
        return False
    if len(set(map(image_size, files))) > 1:
        return False

    def thumbnail(number: int) -> np.ndarray:
        return _resized(read_image(files[number], "RGB", scale=1 / 8), (16, 16)).astype(int)

    places = np.unique(np.linspace(0, len(files) - 2, 5).astype(int))
    return bool(np.median([abs(thumbnail(n) - thumbnail(n + 1)).mean() for n in places]) < 20)


def _resized(pixels: np.ndarray, size: Size | None) -> np.ndarray:
    if size is None or size == pixels.shape[1::-1]:
        return pixels
    shrinks = size[0] < pixels.shape[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)
