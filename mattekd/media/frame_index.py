"""How many frames a video shows, and where decoding can start, from one pass over its file."""

import functools
import itertools
import math
from array import array
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mattekd.errors import MattekdError, first_line
from mattekd.media.colour import ColourTags, tags_of
from mattekd.media.images import Size
from mattekd.media.timeline import Part, StreamClock
from mattekd.media.track import VideoTrack, open_track
from mattekd.media.truncation import require_whole

_SEEK_POINT = np.dtype([("number", "i4"), ("size", "i4"), ("position", "i8"), ("stamp", "i8")])
_ONE_PICTURE_A_PACKET = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4")
_VP8_SHOW_FRAME, _LARGEST_MPEG4_PLACEHOLDER = 0x10, 19
_WITH_DISPLAY_TIMES = ("mov", "matroska", "mpegts", "flv", "mxf")
_UNKNOWN_OR_PROGRESSIVE = (0, 1)
_FRAMES_CHECKED, _LONGEST_TAIL = 4, 64
_TS_PACKET_BYTES = (188, 192)
_MOST_OF_A_FRAME = 0.75


class Orientation(NamedTuple):
    """What a player does to a stored frame, in this order."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


class FrameIndex(NamedTuple):
    length: int
    seek_points: np.ndarray
    """For each keyframe, its number, and its packet's size, position and time stamp."""
    parts: list[Part]
    stored_size: Size
    """Of the first frame, with square pixels, before the orientation."""
    orientation: Orientation
    colour: ColourTags


def frame_index(path: Path) -> FrameIndex:
    """Return a video's index. A process makes it once, and its forked workers inherit it."""
    try:
        status = path.stat()
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    return _build(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.cache
def _build(path: Path, _version: object) -> FrameIndex:
    with open_track(path) as track:
        frames = track.decode(track.packets())
        if (first := next(frames, None)) is None:
            raise MattekdError(f"Cannot read {path}: no frame decodes.")
        head = [frame.pts for frame in (first, *itertools.islice(frames, _FRAMES_CHECKED - 1))]
        size = round(first.width * (track.stream.sample_aspect_ratio or 1)), first.height
        track.rewind()
        packets = _PacketTable(track)
        require_whole(track, packets.end, packets.last_is_partial)
        if track.container.format.name == "mpegts":
            packets.require_one_picture()
        if (shown := packets.display_order(head)) is None:
            shown = _decoded_order(track)
        points = packets.seek_points(shown)
        return FrameIndex(
            len(shown), points, packets.parts(), size, _orientation(first), tags_of(first)
        )


class _PacketTable:
    """The picture's packets, in the order of the file."""

    def __init__(self, track: VideoTrack) -> None:
        self._track, self.end, self.last_is_partial = track, 0.0, False
        self._part_starts, self._spans = [0], dict[int, list[int]]()
        clock, joinable, values = StreamClock(), track.may_be_joined, array("d")
        for row, packet in enumerate(self._demux()):
            if joinable and clock.advance(packet):
                self._part_starts.append(row)
            fields = packet.pts, packet.dts, packet.duration, packet.pos, packet.size
            flags = track.is_keyframe(packet), packet.is_discard, _may_show_nothing(packet)
            values.extend(math.nan if value is None else value for value in (*fields, *flags))
        columns = np.array(values).reshape(-1, 8).T
        self._pts, self._dts, self._duration, self._position, self._size = columns[:5]
        self._is_key, self._is_cut_out, self._is_in_doubt = columns[5:].astype(bool)

    def display_order(self, head: list[int | None]) -> np.ndarray | None:
        """Return each frame's packet by the time stamps, if that agrees with the decoder's `head`.

        It does not for VP8's hidden frames, packed B-frames or B-frames that have no display time.
        """
        context, container = self._track.stream.codec_context, self._track.container.format.name
        rows = np.flatnonzero(~(self._is_cut_out | self._second_fields()))
        if not (
            (context.codec.intra_only or context.codec.canonical_name in _ONE_PICTURE_A_PACKET)
            and (container.startswith(_WITH_DISPLAY_TIMES) or not context.has_b_frames)
            and np.isfinite([*np.array(head, float), self._pts[rows].sum()]).all()
            and len(self._part_starts) == 1
            and not self._is_in_doubt.any()
        ):
            return None
        rows = rows[np.argsort(self._pts[rows])]
        rows = rows[self._pts[rows] >= head[0]]  # A recording may begin between two keyframes.
        steps = np.diff(self._pts[rows])
        # Where an interlaced picture comes sooner than the first ones do, it may be a field.
        is_interlaced = context.field_order not in _UNKNOWN_OR_PROGRESSIVE
        least = _MOST_OF_A_FRAME * steps[:1] * is_interlaced
        agrees = self._pts[rows[:_FRAMES_CHECKED]].tolist() == head and (steps > least).all()
        return rows if agrees and (not self._track.may_be_joined or self._ends_as(rows)) else None

    def _second_fields(self) -> np.ndarray:
        """Camcorders store each field in a packet, which then lasts half a frame."""
        stream, is_field = self._track.stream, np.zeros(len(self._pts), bool)
        if self._track.may_be_joined and (rate := stream.codec_context.framerate):
            lasts = self._duration * float(rate * stream.time_base)
            is_field = (lasts > 0) & (lasts < _MOST_OF_A_FRAME)
        first_key = int(self._is_key.argmax())
        return is_field & ((np.cumsum(is_field) - is_field[:first_key].sum()) % 2 == 0)

    def _ends_as(self, shown: np.ndarray) -> bool:
        """Decode from the last keyframe on, since a stream's header does not tell of a cut.

        If that is far, it takes a sign of a cut: a file that ends within a transport packet.
        """
        track, keys = self._track, shown[self._is_key[shown] & np.isfinite(self._position[shown])]
        if not len(keys):
            return False
        in_whole_packets = any(track.path.stat().st_size % size == 0 for size in _TS_PACKET_BYTES)
        if in_whole_packets and len(self._pts) - keys[-1] > _LONGEST_TAIL:
            return True
        track.container.seek(int(self._position[keys[-1]]), unsupported_byte_offset=True)
        track.decoder.flush_buffers()
        tail = [None if frame.is_corrupt else frame.pts for frame in track.decode(track.packets())]
        return bool(tail) and tail == self._pts[shown[-len(tail) :]].tolist()

    def require_one_picture(self) -> None:
        """Refuse a joined part whose picture is another stream, which FFmpeg would pass over.

        Such a part lies where this picture's packets leave the longest gap.
        """
        path, placed = self._track.path, np.isfinite(self._position)
        starts = (self._position + self._size)[placed]
        ends = np.append(self._position[placed][1:], path.stat().st_size)
        start, end = (int(each[np.argmax(ends - starts)]) for each in (starts, ends))
        try:
            with open_track(path, start) as rest:
                streams = rest.container.streams.video
                found = [s.id for s in streams if s.codec_context and s.codec_context.width]
        except MattekdError:
            return  # There is no picture after it.
        spans = (self._spans.get(stream, [start, end]) for stream in found)
        if any(start <= first and last <= end for first, last in spans):
            raise MattekdError(
                f"{path} joins recordings that number their streams differently, so only one of "
                "them would be read. Use the parts as separate files."
            )

    def seek_points(self, shown: np.ndarray) -> np.ndarray:
        """Take, for each frame, the row of its packet, or -1 if decoding cannot start there."""
        stamps = np.fmin(self._pts, self._dts)
        # A packet is known again by its position. An edit list may play one twice.
        _, group, counts = np.unique(self._position, return_inverse=True, return_counts=True)
        usable = self._is_key & np.isfinite(stamps + self._position) & (counts[group] == 1)
        numbers = np.flatnonzero((shown >= 0) & usable[shown])
        positions = self._position[shown[numbers]]
        numbers = numbers[positions == np.maximum.accumulate(positions)]
        rows, points = shown[numbers], np.empty(len(numbers), _SEEK_POINT)
        points["number"], points["size"] = numbers, self._size[rows]
        points["position"], points["stamp"] = self._position[rows], stamps[rows]
        return points

    def parts(self) -> list[Part]:
        """Let each part's picture begin where the one before it ends."""
        parts, stream = [Part(0, Fraction(0))], self._track.stream
        if len(self._part_starts) > 1:
            period = 1 / (stream.guessed_rate or 25) / stream.time_base
            times = np.fmax(self._pts, self._dts)
            ends = times + np.where(self._duration > 0, self._duration, float(period))
            cuts = self._part_starts[1:]
            for row, before, own in zip(
                cuts, np.split(ends, cuts), np.split(times, cuts)[1:], strict=False
            ):
                gap = round(np.nanmax(before) - np.nanmin(own)) * stream.time_base
                position = int(np.nanmax(self._position[: row + 1][-64:], initial=0))
                parts.append(Part(position, parts[-1].offset + gap))
        return parts

    def _demux(self) -> Iterator[Any]:
        for packet in self._track.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                self.end = max(self.end, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if packet.pos is not None:
                self._spans.setdefault(packet.stream.id, [packet.pos] * 2)[1] = packet.pos
            if packet.size and packet.stream is self._track.stream:
                self.last_is_partial = packet.is_corrupt
                yield packet


def _may_show_nothing(packet: Any) -> bool:
    match packet.stream.codec_context.codec.canonical_name:
        case "vp8" if not memoryview(packet)[0] & _VP8_SHOW_FRAME:
            return True
        case "mpeg4" if packet.size <= _LARGEST_MPEG4_PLACEHOLDER:
            return True
    return packet.is_corrupt


def _decoded_order(track: VideoTrack) -> np.ndarray:
    """Let the decoder count. Return each keyframe's packet, and -1 for every other frame."""
    track.rewind()
    last_row, damaged, shown = -1, set(), array("q")

    def numbered() -> Iterator[Any]:
        nonlocal last_row
        for last_row, packet in enumerate(track.packets()):
            packet.pts = last_row  # The decoder hands it on to the packet's frame.
            yield packet

    for frame in track.decode(numbered()):
        may_be_key = frame.key_frame or not frame.pict_type  # libvpx tells neither.
        shown.append(frame.pts if may_be_key and frame.pts is not None else -1)
        if frame.is_corrupt:
            damaged.add(frame.pts)
    if last_row in damaged:
        raise MattekdError(f"{track.path} is cut off: its last frame is incomplete.")
    return np.array(shown)


def _orientation(frame: Any) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    # A player shows the pixel (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)
