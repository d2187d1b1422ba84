"""Carrying a video's sound tracks over to its matted copy."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

from mattekd.media.video import open_video

log = logging.getLogger(__name__)

_WIDELY_PLAYED_IN_MP4 = ("aac", "mp3", "ac3", "eac3", "alac", "opus", "flac")


class Sound:
    """Copies the packets where the new container takes them, and else encodes them anew."""

    def __init__(self, path: Path, start: Fraction, cleanup: ExitStack) -> None:
        self._input, self._start = cleanup.enter_context(open_video(path)).container, start
        self._copied: dict[int, Any] = {}
        self._encoded: dict[int, Any] = {}
        self._packets: Iterator[Any] = iter(())

    def add_streams(self, output: Any) -> None:
        self._output, kind = output, output.format.name
        for track in self._input.streams.audio:
            if track.codec_context is None:
                log.warning("Sound track %d is of an unknown kind, and is left out.", track.index)
                continue
            name = track.codec_context.codec.canonical_name
            fits = {"webm": name in ("opus", "vorbis"), "matroska": True}.get(
                kind,
                name in _WIDELY_PLAYED_IN_MP4 and (kind == "mp4" or name not in ("opus", "flac")),
            )
            # In a transport stream, AAC has no header that another container could take.
            if fits and (name != "aac" or track.codec_context.extradata):
                self._copied[track.index] = output.add_stream_from_template(track)
            else:
                layout = {1: "mono", 6: "5.1", 8: "7.1"}.get(track.layout.nb_channels, "stereo")
                codec = "libopus" if kind == "webm" else "aac"
                self._encoded[track.index] = output.add_stream(codec, 48000, layout=layout)
                self._encoded[track.index].bit_rate = 96_000 * min(track.layout.nb_channels, 4)
        if tracks := [self._input.streams[n] for n in (*self._copied, *self._encoded)]:
            self._packets = self._input.demux(tracks)

    def copy_until(self, time: Fraction | None) -> None:
        """Keep pace with the picture, so that nothing piles up. With None, go to the end."""
        for packet in self._packets:
            reached = None
            if packet.pts is not None:
                shift = round(self._start / packet.time_base)
                packet.pts -= shift
                packet.dts = packet.pts if packet.dts is None else packet.dts - shift
                reached = packet.pts * packet.time_base
            if (encoder := self._encoded.get(packet.stream.index)) is not None:
                for samples in packet.decode():
                    self._output.mux(encoder.encode(samples))
            elif packet.size:
                packet.stream = self._copied[packet.stream.index]
                self._output.mux(packet)
            if time is not None and reached is not None and reached > time:
                return
        if time is None:
            for encoder in self._encoded.values():
                self._output.mux(encoder.encode())
