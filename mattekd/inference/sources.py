"""What is to be matted, as readers: one for each clip, and one for each folder's photographs."""

import logging
from collections.abc import Collection
from fractions import Fraction
from pathlib import Path

from mattekd.errors import MattekdError, listing
from mattekd.media.footage import Footage, find_clips
from mattekd.media.frames import is_moving
from mattekd.media.images import Size, is_image
from mattekd.media.readers import AnimationReader, PictureReader, Reader, VideoReader
from mattekd.storage.outputs import is_ours

log = logging.getLogger(__name__)


def open_source(path: Path, size: Size | None, rate: Fraction) -> Reader:
    """Open a file, or a folder of frames."""
    first, *others = find_sources(path, size, rate, "frames")[0]
    if others:
        raise MattekdError(f"{path} holds several clips, such as {others[0].path}. Name one.")
    return first


def find_sources(
    root: Path, size: Size | None, rate: Fraction, kind: str, outputs: Collection[Path] = ()
) -> tuple[list[Reader], list[Path]]:
    """Return the readers of a file or folder, and the files that cannot be read."""
    found = find_clips(root, kind)
    if not root.is_dir():
        return [_open_file(root, size, rate)], []
    # An output folder inside the input may hold the results of an earlier run.
    inner = [output.resolve() for output in outputs if root.resolve() in output.resolve().parents]
    unwanted = []
    for name, file in [(name, root / files[0]) for name, files in found.items()]:
        if any(map(file.resolve().is_relative_to, inner)) and is_ours(file):
            del found[name]
        elif kind != "auto" and is_moving(file) != (kind == "videos"):
            unwanted.append(root / name)
            del found[name]
    if unwanted and not found:
        raise MattekdError(f"{root} holds no {kind}, but {listing(unwanted, limit=3)}.")
    if unwanted:
        log.warning("Taking only the %s, and not %s.", kind, listing(unwanted, limit=3))
    footage, readers, stills = Footage(root, found=found), list[Reader](), dict[Path, list[Path]]()
    for clip in range(len(footage)):
        if len(files := footage.files(clip)) > 1:
            readers.append(PictureReader(root / footage.names[clip], files, size, rate, True))
        elif is_moving(files[0]):
            readers.append(_open_file(files[0], size, rate))
        else:
            stills.setdefault(files[0].parent, []).append(files[0])
    readers += [PictureReader(*each, size, rate, kind == "frames") for each in stills.items()]
    return readers, [root / name for name in footage.left_out]


def _open_file(path: Path, size: Size | None, rate: Fraction) -> Reader:
    if not is_moving(path):
        return PictureReader(path, [path], size, rate, related=False)
    return AnimationReader(path, size) if is_image(path.name) else VideoReader(path, size)
