"""The frames of one clip, be they image files, or part of a video or an animation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mattekd.media.animation import Animation, is_animation, open_animation
from mattekd.media.frame_index import frame_index
from mattekd.media.images import Channels, Size, image_size, is_image, read_image, require_size
from mattekd.media.video import Video, VideoFrame, open_video

Frame = Path | VideoFrame
_MOST_KEPT = 64


class Source(NamedTuple):
    frames: Sequence[Any]
    size: Size
    decode: Callable[[Any, float], np.ndarray]
    """Takes one of the frames, and the least scale that will do."""


def is_moving(path: Path) -> bool:
    """Whether a file is an animation, or is no image and so is tried as a video."""
    return not is_image(path.name) or is_animation(path)


def count_frames(path: Path) -> int:
    """Return how many frames a player shows of a file: 1 of a picture."""
    if not is_image(path.name):
        return frame_index(path).length
    if not is_animation(path):
        return 1
    with open_animation(path) as animation:
        return len(animation)


def frame_size(path: Path) -> Size:
    """Return the upright size of an image, or of a video's first frame."""
    if is_image(path.name):
        return image_size(path)
    with open_video(path) as video:
        return video.size


def open_frames(frames: Sequence[Frame], channels: Channels, size: Size | None = None) -> Source:
    """Prepare to decode frames, which must have the given size, or else the first one's.

    A long rising run of a video is streamed: taken in order, it needs the memory of one frame.
    """
    if isinstance(first := frames[0], Path):
        size = size or image_size(first)
        return Source(frames, size, lambda path, scale: read_image(path, channels, size, scale))
    numbers = [frame.number for frame in frames if isinstance(frame, VideoFrame)]
    stream = _decoded(first.path, numbers)
    video, number, picture = next(stream)
    require_size(first.path, video.size, size)
    kept = {number: picture}
    if len(numbers) <= _MOST_KEPT or numbers != sorted(numbers):
        kept |= {number: picture for _, number, picture in stream}

    def decode(frame: VideoFrame, scale: float) -> np.ndarray:
        nonlocal stream, kept
        if frame.number < min(kept):
            stream = _decoded(frame.path, [n for n in numbers if n >= frame.number])
        while frame.number not in kept:
            _, number, picture = next(stream)
            kept = {number: picture}
        return video.pixels(kept[frame.number], channels, scale)

    return Source(frames, video.size, decode)


def _decoded(path: Path, numbers: list[int]) -> Iterator[tuple[Video | Animation, int, Any]]:
    opened: AbstractContextManager[Video | Animation]
    opened = open_animation(path) if is_image(path.name) else open_video(path)
    with opened as video:
        for number, picture in video.frames_at(numbers):
            yield video, number, picture
