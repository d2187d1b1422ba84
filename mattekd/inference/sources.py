"""What is to be matted: a video, a folder of videos, a folder of frames, or photographs."""

import logging
import re
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path

import numpy as np

from mattekd.errors import MattekdError, listing
from mattekd.media import index
from mattekd.media.animation import is_animation
from mattekd.media.frames import is_moving
from mattekd.media.images import Size, image_size, is_image, read_image
from mattekd.media.readers import AnimationReader, PictureReader, Reader, VideoReader, resized
from mattekd.media.writers import is_result

log = logging.getLogger(__name__)


def open_source(path: Path, size: Size | None, rate: Fraction, kind: str = "auto") -> Reader:
    """`kind` says whether a folder holds `frames` or `photos`."""
    if not path.exists():
        raise MattekdError(f"{path} does not exist.")
    if not path.is_dir():
        if not path.is_file():
            raise MattekdError(f"{path} is a pipe or a device, but must be read twice. Save it.")
        if path.suffix.lower() in (".heic", ".heif", ".hif"):  # FFmpeg would give one of its tiles.
            raise MattekdError(f"{path} cannot be read: convert it to PNG or JPEG.")
        if is_animation(path):
            return AnimationReader(path, size)
        if is_image(path.name):
            return PictureReader(path, [path], size, rate, related=False)
        return VideoReader(path, size)
    found = _files_under(path)
    own = [file for file in found if file.parent == path]
    below = dict.fromkeys(f"{f.relative_to(path).parts[0]}/" for f in found if f.parent != path)
    videos = dict.fromkeys(filter(is_moving, own))
    if not (files := [file for file in own if file not in videos]):
        hint = f" of its own. Name one of its folders: {listing(below, 3)}" if below else ""
        wanted = "pictures or videos" if kind == "auto" else "pictures"
        raise MattekdError(f"{path} holds no {wanted}{hint}.")
    related = kind == "frames"
    if kind == "auto":
        related = look_like_frames(files)
        taken_as = "the frames of one clip" if related else "unrelated photographs"
        log.info("Taking the %d pictures as %s. --input-type overrules that.", len(files), taken_as)
    if videos:
        names = listing([video.name for video in videos], limit=3)
        log.warning("Leaving out %s. --input-type videos mattes the videos instead.", names)
    if below:
        log.warning("Leaving out the subfolders of %s: %s.", path, listing(below, limit=3))
    return PictureReader(path, files, size, rate, related)


def find_videos(path: Path, kind: str, outputs: Collection[Path]) -> list[Path]:
    """Return the videos at any depth if `path` counts as a folder of videos, and else none."""
    if kind not in ("auto", "videos") or not path.is_dir():
        return []
    files = _files_under(path)
    if kind == "auto" and any(file.parent == path and not is_moving(file) for file in files):
        return []
    # An output folder inside the input may hold the results of an earlier run.
    inner = [output.resolve() for output in outputs if path.resolve() in output.resolve().parents]
    videos, pictures = list[Path](), list[Path]()
    for file in files:
        if not (any(map(file.resolve().is_relative_to, inner)) and is_result(file)):
            (videos if is_moving(file) else pictures).append(file)
    if kind == "videos" and not videos:
        raise MattekdError(f"{path} holds no videos.")
    if videos and pictures:
        log.warning("Only videos are matted, and not %s.", listing(pictures, limit=3))
    return videos


def _files_under(folder: Path) -> list[Path]:
    return [folder / files[0] for files in index.list_clips(folder, stills=True).values()]


def look_like_frames(files: list[Path]) -> bool:
    """Frames are numbered, have one size, and mostly resemble the next one."""
    if len(files) < 2 or len({re.sub(r"\d+", "0", file.name) for file in files}) > 1:
        return False
    if len(set(map(image_size, files))) > 1:
        return False

    def thumbnail(number: int) -> np.ndarray:
        return resized(read_image(files[number], "RGB", scale=1 / 8), (16, 16)).astype(int)

    places = np.unique(np.linspace(0, len(files) - 2, 5).astype(int))
    return bool(np.median([abs(thumbnail(n) - thumbnail(n + 1)).mean() for n in places]) < 20)
