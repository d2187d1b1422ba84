"""Carrying a video's sound tracks over to its matted copy."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from mattekd.errors import MattekdError, require
from mattekd.media.frame_index import frame_index
from mattekd.media.timeline import Timeline, shift_packet
from mattekd.media.track import open_track

log = logging.getLogger(__name__)

_PLAYED_IN_MOV = ("aac", "mp3", "ac3", "eac3", "alac")
_PLAYED = {"mov": (*_PLAYED_IN_MOV, "pcm_"), "mp4": (*_PLAYED_IN_MOV, "opus", "flac")}
"""FFmpeg puts more into these two containers than players take out."""


class _Encoding(NamedTuple):
    codec: str
    options: dict[str, str]


_AAC, _OPUS, _PCM = (_Encoding(name, {}) for name in ("aac", "libopus", "pcm_s24le"))
_DISCRETE_OPUS = _Encoding("libopus", {"mapping_family": "255"})
_ENCODINGS = {
    "mp4": (_AAC, _DISCRETE_OPUS),
    "webm": (_OPUS, _DISCRETE_OPUS),
    "mov": (_AAC, _PCM),
    "matroska": (_AAC, _PCM),
}
"""For each container, the usual encoding, and one that takes any arrangement of channels."""


class _SoundTrack:
    def __init__(self, stream: Any, encodes: bool, timeline: Timeline) -> None:
        self._stream, self._encodes, self.timeline = stream, encodes, timeline
        self._read_until = -math.inf
        self._next_sample: int | None = None
        self._av, self._warn = require("av", "video"), cache(log.warning)  # Each notice once.
        self._resampler: Any = None
        self._form: tuple[str, str, int] | None = None

    def convert(self, packet: Any) -> list[Any]:
        if packet.dts is not None:
            # Where joined parts overlap, a container would refuse the sound that comes twice.
            if packet.dts <= self._read_until:
                return []
            self._read_until = packet.dts
        if self._encodes:
            return [out for samples in self._decoded(packet) for out in self._encoded(samples)]
        packet.stream = self._stream
        return [packet] if packet.size else []

    def flush(self) -> list[Any]:
        return self._encoded(None) + self._stream.encode() if self._encodes else []

    def _decoded(self, packet: Any) -> list[Any]:
        try:
            return packet.decode()
        except self._av.FFmpegError:  # A recording often begins or ends within a packet.
            self._warn("Some of the sound is damaged, and is left out.")
            return []

    def _encoded(self, samples: Any) -> list[Any]:
        """Take the next samples, or None for those that the resampler holds back."""
        packets, encoder = [], self._stream.codec_context
        form = samples and (samples.format.name, samples.layout.name, samples.rate)
        if form and form != self._form:  # A broadcast may go from stereo to surround and back.
            if samples.layout.nb_channels > encoder.layout.nb_channels:
                self._warn(
                    f"Sound in {form[1]} is mixed down to {encoder.layout.name}, as it began."
                )
            packets, self._form = self._encoded(None), form
            self._resampler = self._av.AudioResampler(encoder.format, encoder.layout, encoder.rate)
        for frame in self._resampler.resample(samples) if self._resampler else ():
            first = (
                (self._next_sample or 0) if frame.pts is None else round(frame.time * frame.rate)
            )
            free = first if self._next_sample is None else self._next_sample
            if first + frame.samples > free:  # Overlaps must not add up to a delay.
                frame.pts, frame.time_base = max(first, free), Fraction(1, frame.rate)
                self._next_sample = frame.pts + frame.samples
                packets += self._stream.encode(frame)
        return packets


class Sound:
    """Copies the packets where the new container takes them, and else encodes them anew."""

    def __init__(self, path: Path, start: Fraction, cleanup: ExitStack) -> None:
        self._path, self._start = path, start
        self._input = cleanup.enter_context(open_track(path))
        self._tracks: dict[int, _SoundTrack] = {}
        self._packets: Iterator[Any] = iter(())

    def add_streams(self, output: Any) -> None:
        self._output = output
        for track in self._input.container.streams.audio:
            if track.codec_context is None or not track.codec_context.layout.nb_channels:
                log.warning("Sound track %d is of an unknown kind, and is left out.", track.index)
                continue
            encoding = self._choose_encoding(track, output.format.name)
            stream = _add_stream(output, track, encoding)
            tags = {key: track.metadata.get(key) for key in ("language", "title")}
            stream.metadata.update({key: value for key, value in tags.items() if value})
            timeline = Timeline(frame_index(self._path).parts)
            self._tracks[track.index] = _SoundTrack(stream, encoding is not None, timeline)
        if self._tracks:
            self._packets = self._input.demux(*self._tracks)

    def copy_until(self, time: Fraction | None) -> None:
        """Keep pace with the picture, so that nothing piles up. With None, go to the end."""
        for packet in self._packets:
            track = self._tracks[packet.stream.index]
            shift_packet(track.timeline.restamp(packet), -self._start)
            if packet.dts is None:
                packet.dts = packet.pts
            reached = None if packet.pts is None else packet.pts * packet.time_base
            self._output.mux(track.convert(packet))
            if time is not None and reached is not None and reached > time:
                return
        if time is None:
            for track in self._tracks.values():
                self._output.mux(track.flush())

    def _choose_encoding(self, track: Any, container: str) -> _Encoding | None:
        """Return None if the track can be copied. No choice changes the number of channels."""
        name = track.codec_context.codec.canonical_name
        takes = partial(_container_takes, container, track)
        # In a transport stream, AAC has no header that another container could take.
        headless = name == "aac" and not track.codec_context.extradata
        if name.startswith(_PLAYED.get(container, "")) and not headless and takes(None):
            return None
        encodings = _ENCODINGS[container]
        if name.startswith(("pcm_", "flac", "alac", "truehd")) and _PCM in encodings:
            encodings = encodings[::-1]  # What was lossless stays so.
        for encoding in filter(takes, encodings):
            log.info("The %s sound of %s is encoded anew, as %s.", name, self._path, encoding.codec)
            return encoding
        raise MattekdError(
            f"{container} cannot hold the {track.codec_context.layout.nb_channels} channels of "
            f"sound in {self._path}. Write a .mov or an .mkv."
        )


def _container_takes(container: str, track: Any, encoding: _Encoding | None) -> bool:
    """Ask FFmpeg, whose answer depends on the rate and the channels as well as on the codec."""
    av = require("av", "video")
    try:
        with av.open(io.BytesIO(), "w", container) as trial:
            _add_stream(trial, track, encoding)
            trial.start_encoding()
    except (av.FFmpegError, ValueError):
        return False
    return True


def _add_stream(output: Any, track: Any, encoding: _Encoding | None) -> Any:
    if encoding is None:
        return output.add_stream_from_template(track)
    source = track.codec_context
    # Encoders know the surround channels as "back", and take no layout that is only a number.
    layout = source.layout.name.removesuffix("(side)")
    if layout.endswith(" channels"):
        layout = _default_layout(source.layout)
    rate = source.rate if encoding is _PCM else 48000
    channels, options = source.layout.nb_channels, dict(encoding.options)
    if encoding is _OPUS and channels > 2:
        options["mapping_family"] = "1"  # By default, FFmpeg mixes up the channels of 5.0.
    stream = output.add_stream(encoding.codec, rate, options, layout=layout)
    stream.codec_context.bit_rate = (96_000 if channels <= 2 else 64_000) * channels
    return stream


def _default_layout(layout: Any) -> str:
    try:
        return require("av", "video").AudioLayout(f"{layout.nb_channels}c").name
    except ValueError:  # There is none for this many channels.
        return layout.name
