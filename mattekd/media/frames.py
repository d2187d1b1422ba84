"""The frames of one clip, be they image files or part of a video."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mattekd.media.images import Channels, Size, image_size, read_image, require_size
from mattekd.media.video import VideoFrame, open_video

Frame = Path | VideoFrame


class Source(NamedTuple):
    frames: Sequence[Frame]
    size: Size
    decode: Callable[[Any, float], np.ndarray]
    """Takes one of the frames, and the least scale that will do."""


def open_frames(frames: Sequence[Frame], channels: Channels, size: Size | None = None) -> Source:
    """Prepare to decode frames, which must have the given size, or else the first one's."""
    if isinstance(first := frames[0], Path):
        size = size or image_size(first)
        return Source(frames, size, lambda path, scale: read_image(path, channels, size, scale))
    with open_video(first.path) as video:
        decoded = dict(video.frames_at(f.number for f in frames if isinstance(f, VideoFrame)))
        require_size(first.path, found := video.upright_size(decoded[first.number]), size)
    return Source(frames, found, lambda f, scale: video.pixels(decoded[f.number], channels, scale))
