"""Decoding frames of video files, through PyAV."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from mattekd.errors import MattekdError, require
from mattekd.media.colour import SRGB, convert_gamut, matrix_of
from mattekd.media.frame_index import frame_index
from mattekd.media.images import Channels, Size
from mattekd.media.mattes import is_grey
from mattekd.media.track import VideoTrack, open_track

_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".ts", ".wmv", ".flv", ".ogv", ".mxf", ".3gp"),
    *(".m2t", ".m2v", ".vob", ".dv", ".asf", ".f4v", ".qt", ".3g2", ".y4m", ".h264", ".hevc"),
)
_FRAMES_WORTH_A_SEEK = 8


class VideoFrame(NamedTuple):
    """The frame that a player shows after `number` others, however long each of them lasts."""

    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path} (frame {self.number})"


class Video:
    """An open file, whose frames are read by number."""

    def __init__(self, track: VideoTrack) -> None:
        self.path, self.track, self.index = track.path, track, frame_index(track.path)
        width, height = self.index.stored_size
        self.size: Size = (height, width) if self.index.orientation.transpose else (width, height)
        self._av, self._has_read = require("av", "video"), False
        self._converter = self._av.video.reformatter.VideoReformatter()
        modes = self._av.video.reformatter.Interpolation
        # The quick conversion is up to two levels too dark, so a matte would never be solid.
        self._exactly = modes.AREA | modes.ACCURATE_RND | modes.FULL_CHR_H_INT

    def frames_at(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Yield each number with its decoded frame, in rising order."""
        keyframes = np.ascontiguousarray(self.index.seek_points["number"])
        frames: Iterator[tuple[int, Any]] | None = None
        reached = 0
        for number in sorted(set(numbers)):
            point = int(keyframes.searchsorted(number, "right")) - 1
            if frames is None or (point > 0 and keyframes[point] > reached + _FRAMES_WORTH_A_SEEK):
                frames = self._frames_from(point, number)
            reached, frame = next((pair for pair in frames if pair[0] >= number), (-1, None))
            if reached != number:
                raise MattekdError(f"Cannot read {self.path}: it has no frame {number}.")
            yield number, frame

    def pixels(self, frame: Any, channels: Channels, scale: float = 1) -> np.ndarray:
        """Return a decoded frame as an SDR player shows it, (H, W, C) uint8, shrunk by `scale`."""
        if channels == "RGB" and self.index.colour.is_wide:
            shown = convert_gamut(self.original(frame, scale), self.index.colour, SRGB)
            return cv2.convertScaleAbs(shown, alpha=1 / 257)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        if channels == "alpha" and not has_alpha:
            raise MattekdError(
                f"Cannot read {self.path}: it has no alpha channel, and there is no pha/ folder "
                "beside it."
            )
        planar = channels == "RGB" or not has_alpha  # FFmpeg makes planes twice as fast.
        converted = self._converted(frame, "gbrp" if planar else "rgba", scale)
        pixels = _merged_planes(converted) if planar else converted.to_ndarray()
        if channels == "alpha":
            pixels = pixels[..., 3:]
        elif channels != "RGB" and not has_alpha and is_grey(pixels[::8, ::8]):
            pixels = pixels[..., 1:2]
        return self._upright(pixels)

    def original(self, frame: Any, scale: float = 1) -> np.ndarray:
        """Return a decoded frame in the video's own colours, as (H, W, 3) uint16."""
        # In planes, since FFmpeg's exact conversion from 4:2:0 to rgb48 gives wrong colours.
        return self._upright(self._converted(frame, "gbrp16le", scale).to_ndarray())

    def _converted(self, frame: Any, pixel_format: str, scale: float) -> Any:
        width, height = (max(round(side * scale), 1) for side in self.index.stored_size)
        if frame.interlaced_frame:
            frame = self._deinterlaced(frame)
        if not (frame.format.is_rgb or frame.format.has_palette):
            frame.colorspace = matrix_of(frame)
        return self._converter.reformat(
            frame, width, height, pixel_format, interpolation=self._exactly, threads=1
        )

    def _deinterlaced(self, frame: Any) -> Any:
        """From its own first field, so that a frame is the same wherever decoding began."""
        graph = self._av.filter.Graph()
        graph.threads = 1
        source = graph.add_buffer(None, frame.width, frame.height, frame.format, None, Fraction(1))
        graph.link_nodes(source, graph.add("estdif", "mode=frame"), graph.add("buffersink"))
        graph.push(frame)
        graph.push(None)
        return graph.pull()

    def _upright(self, pixels: np.ndarray) -> np.ndarray:
        transpose, mirror, flip = self.index.orientation
        pixels = pixels.swapaxes(0, 1) if transpose else pixels
        return np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])

    def _frames_from(self, point: int, wanted: int) -> Iterator[tuple[int, Any]]:
        """Decode from a seek point or, where that does not lead to `wanted`, from the start."""
        if point > 0 and (packets := self._packets_from(point)) is not None:
            self.track.decoder.flush_buffers()
            frames = self._numbered(packets, None)
            if (first := next(frames, None)) is not None and first[0] <= wanted:
                return itertools.chain([first], frames)
        if self._has_read:
            self.track.rewind()
        self._has_read = True
        return self._numbered(self.track.packets(), 0)

    def _packets_from(self, point: int) -> Iterator[Any] | None:
        points, container = self.index.seek_points, self.track.container
        self._has_read = True
        # A seek may land after its keyframe, so go back until one does not.
        for earlier in (point - back for back in (0, 1, 4, 16) if back <= point):
            with suppress(self._av.FFmpegError):
                if self.track.may_be_joined:
                    container.seek(int(points[earlier]["position"]), unsupported_byte_offset=True)
                else:
                    container.seek(int(points[earlier]["stamp"]), stream=self.track.stream)
                packets = self.track.packets()
                for packet in packets:
                    if (found := self._seek_point_of(packet)) == point:
                        return itertools.chain([packet], packets)
                    if found is not None and found > point:
                        break
        return None

    def _seek_point_of(self, packet: Any) -> int | None:
        points = self.index.seek_points
        if not packet.is_keyframe or packet.pos is None:
            return None
        point = bisect.bisect_left(points["position"], packet.pos)
        found = points[point : point + 1][["position", "size"]].tolist()
        return point if found == [(packet.pos, packet.size)] else None

    def _numbered(self, packets: Iterable[Any], number: int | None) -> Iterator[tuple[int, Any]]:
        """Count the decoder's frames from `number`, or else from the first seek point's."""

        def marked(packet: Any) -> Any:
            point = self._seek_point_of(packet)
            # The decoder hands it on to the packet's frame.
            packet.pts = None if point is None else int(self.index.seek_points[point]["number"])
            return packet

        for frame in self.track.decode(map(marked, packets)):
            number = frame.pts if number is None else number
            if number is None:
                continue  # Stored after the keyframe, but shown before it.
            if frame.pts not in (None, number):
                raise MattekdError(f"Cannot read {self.path}: frames before {frame.pts} are lost.")
            yield number, frame
            number += 1


def _merged_planes(frame: Any) -> np.ndarray:
    green, blue, red = (
        np.ndarray((frame.height, frame.width), np.uint8, plane, strides=(plane.line_size, 1))
        for plane in frame.planes
    )
    return cv2.merge([red, green, blue])


@contextmanager
def open_video(path: Path) -> Iterator[Video]:
    with open_track(path) as track:
        yield Video(track)


def is_video(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)
