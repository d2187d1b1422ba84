"""Knowing files, clips and sets by their content, whatever their names and places.

Checkpoints and the names of labels store these ids, so they are part of those formats.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from mattekd.media.index import Clips
from mattekd.media.video import is_video
from mattekd.storage.digests import digest_of_file, digest_of_text

_BLOCK = 2**14
_BLOCKS_OF_A_PICTURE, _BLOCKS_OF_A_VIDEO = 3, 64
_UNCOMPRESSED = (".bmp", ".tif", ".tiff")
"""They are read whole. In a compressed picture, a change shifts all that follows it."""
_CLIPS_OF_A_SET = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def file_id(path: Path) -> str:
    """Hash a file's size, and blocks from all over it."""
    try:
        status = path.stat()
        return _file_id(path, status.st_size, (status.st_ino, status.st_mtime_ns))
    except OSError:  # Whoever needs the file will report it.
        return digest_of_text(path.name)


@cache
def _file_id(path: Path, size: int, _version: object) -> str:
    blocks = _BLOCKS_OF_A_VIDEO if is_video(path.name) else _BLOCKS_OF_A_PICTURE
    if size <= blocks * _BLOCK or path.suffix.lower() in _UNCOMPRESSED:
        return digest_of_file(path)
    content = hashlib.sha256()
    with path.open("rb") as file:
        # Even steps could meet the same black border in each frame of a raw video.
        for share in (*(np.arange(blocks - 1) * _GOLDEN_RATIO % 1), 1):
            file.seek(int(share * (size - _BLOCK)))
            content.update(file.read(_BLOCK))
    return digest_of_text(content.digest(), size)


def frames_id(clips: Clips, clip: int, numbers: Sequence[int]) -> str:
    files = (each if isinstance(each, Path) else each.path for each in clips.frames(clip, numbers))
    return digest_of_text(list(numbers), *map(file_id, dict.fromkeys(files)))


def clip_id(clips: Clips, clip: int) -> str:
    length = int(clips.lengths[clip])
    return frames_id(clips, clip, (0, length // 2, length - 1))


def clips_id(clips: Clips, used: np.ndarray | None = None) -> str:
    """Hash the clips' lengths, the sizes of their first files, and the content of a few."""
    used = np.arange(len(clips)) if used is None else used
    sizes = []
    for clip in used.tolist():
        with suppress(OSError):
            sizes.append(clips.file(clip).stat().st_size)
    few = used[:: len(used) // _CLIPS_OF_A_SET + 1]
    return digest_of_text(
        clips.lengths[used].tolist(), sizes, [clip_id(clips, clip) for clip in few]
    )
