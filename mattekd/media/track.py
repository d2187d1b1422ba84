"""Opening a video file through PyAV, and decoding its picture."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from mattekd.errors import MattekdError, first_line, require
from mattekd.media.colour import UNTAGGED, ColourTags
from mattekd.media.images import MOST_PIXELS

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Bits of a frame's first byte that are 0 in a keyframe (RFC 6386, 9.1; VP9 specification, 6.2).
_NOT_KEY_BITS = {"libvpx": 0b0001, "libvpx-vp9": 0b1100}


class VideoTrack:
    """The main picture stream of a file."""

    def __init__(self, path: Path, first_byte: int = 0) -> None:
        self.path, self._first_byte, self._av = path, first_byte, require("av", "video")
        self._open()

    def rewind(self) -> None:
        """Go back to the first packet, which a seek does not find in every container."""
        self.close()
        self._open()

    def close(self) -> None:
        self.container.close()

    def packets(self) -> Iterator[Any]:
        # An empty packet stands for a dropped frame, and would tell the decoder to finish.
        return (packet for packet in self.demux(self.stream) if packet.size)

    def demux(self, *streams: Any) -> Iterator[Any]:
        """Yield the packets of these streams, or of all."""
        # After the last packet, PyAV may trip over a stream that began late in the file.
        with suppress(IndexError):
            yield from self.container.demux(*streams)

    def decode(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Yield the frames in the order in which a player shows them."""
        started = False
        for packet in packets:
            try:
                frames = self.decoder.decode(packet)
            except self._av.InvalidDataError:
                if started:
                    raise
                continue  # A recording may begin between two keyframes.
            started = started or bool(frames)
            yield from map(self._tagged, frames)
        yield from map(self._tagged, self.decoder.decode(None))

    def is_keyframe(self, packet: Any) -> bool:
        """Whether decoding can start here. A WebM's alpha has keyframes of its own."""
        if not packet.is_keyframe or self.decoder.name not in _NOT_KEY_BITS:
            return packet.is_keyframe
        alpha = bytes(packet.get_sidedata("matroska_block_additional"))[8:9]  # After its id.
        return not int.from_bytes(alpha) & _NOT_KEY_BITS[self.decoder.name]

    @property
    def may_be_joined(self) -> bool:
        """Whether the container's clock may jump, as in transport streams joined end to end."""
        return bool(self.container.format.flags & self._av.format.Flags.ts_discont.value)

    def _tagged(self, frame: Any) -> Any:
        """Some codecs, such as ProRes and VP9, leave colour tags to the container."""
        for tag, value in self._colour.items():
            if getattr(frame, tag) == getattr(UNTAGGED, tag):
                setattr(frame, tag, value)
        return frame

    def _open(self) -> None:
        # As a local file only: FFmpeg reads a name with a colon as a protocol, and follows lists.
        options = {"protocol_whitelist": "file", "skip_initial_bytes": str(self._first_byte)}
        # Before version 19, PyAV refuses a file for a title that is not UTF-8.
        lenient = {"metadata_errors": "ignore"} if self._av.__version__.startswith("18.") else {}
        self.container = self._av.open(f"file:{self.path}", options=options, **lenient)
        streams = self.container.streams.video
        moving = [s for s in streams if not s.disposition & s.disposition.attached_pic]
        if not moving:
            raise MattekdError(f"{self.path} has no moving picture.")
        self.stream = moving[0]
        self.decoder = self.stream.codec_context
        if self.decoder is None:
            raise MattekdError(f"Cannot read {self.path}: FFmpeg has no decoder for its picture.")
        if self.decoder.width * self.decoder.height > MOST_PIXELS:
            raise MattekdError(f"Cannot read {self.path}: its frames are too large.")
        self._colour = {tag: getattr(self.decoder, tag) for tag in ColourTags._fields}
        tags = {key.lower(): value for key, value in self.stream.metadata.items()}
        if tags.get("alpha_mode") == "1" and self.decoder.name in _ALPHA_DECODERS:
            # FFmpeg's own VP8 and VP9 decoders drop the alpha.
            self.decoder = self._av.CodecContext.create(_ALPHA_DECODERS[self.decoder.name], "r")


@contextmanager
def open_track(path: Path, first_byte: int = 0) -> Iterator[VideoTrack]:
    av = require("av", "video")
    try:
        with closing(VideoTrack(path, first_byte)) as track:
            yield track
    except av.FFmpegError as error:
        raise MattekdError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error
