"""Telling a video that ends early from a short one. FFmpeg reads both without an error."""

from typing import BinaryIO

from mattekd.errors import MattekdError
from mattekd.media.track import VideoTrack

_SECONDS_OF_SLACK = 0.5


def require_whole(track: VideoTrack, end: float, last_is_partial: bool) -> None:
    """Hold a file, whose packets last until `end` seconds, to what its header promises."""
    size, promised = track.path.stat().st_size, _promised_bytes(track)
    if promised is not None and size < promised:
        raise MattekdError(f"{track.path} is cut off: it has {size:,} of its {promised:,} bytes.")
    if last_is_partial:
        raise MattekdError(f"{track.path} is cut off: its last frame is incomplete.")
    seconds = (track.container.duration or 0) / 10**6
    slack = _SECONDS_OF_SLACK + 1 / (track.stream.guessed_rate or 25)
    if promised is None and not track.may_be_joined and 0 < end < seconds - slack:
        raise MattekdError(
            f"{track.path} is cut off: it ends after {end:.1f} of its {seconds:.1f} seconds."
        )


def _promised_bytes(track: VideoTrack) -> int | None:
    container = track.container.format.name
    if container.startswith("mov"):
        return max((entry.pos + entry.size for entry in track.stream.index_entries), default=None)
    with track.path.open("rb") as file:
        if container.startswith("matroska"):
            file.seek(_element_end(file) or 0)  # Past the EBML header, to the segment.
            return _element_end(file)
        if container == "avi":
            size = int.from_bytes(file.read(8)[4:], "little")
            return size + 8 if 0 < size < 2**32 - 1 else None
    return None


def _element_end(file: BinaryIO) -> int | None:
    """Read an EBML element's name and size (RFC 8794). A live recording leaves the size unknown."""
    first = file.read(5)[4:]
    width = 9 - int.from_bytes(first).bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(first + file.read(width - 1)) & unknown
    return None if size == unknown else file.tell() + size
