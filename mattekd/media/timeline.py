"""One rising clock for a file whose parts were joined end to end, each with a clock of its own."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

# The jumps, in seconds, that FFmpeg's own command takes for a break in the clock.
_BACK, _AHEAD = 0.1, 10


class Part(NamedTuple):
    position: int
    """The byte at which its picture begins."""
    offset: Fraction
    """The seconds to add to its time stamps."""


class StreamClock:
    """Follows the decoding time of one stream."""

    def __init__(self) -> None:
        self._last: float | None = None
        self._delay = 0

    def advance(self, packet: Any) -> bool:
        """Return whether the clock jumps at this packet, and mend a display time that strays."""
        if packet.dts is None:
            return False
        if packet.pts is not None:
            # In a program stream, FFmpeg gives a part's last frame a time from another part.
            if 0 <= (packet.pts - packet.dts) * float(packet.time_base) <= _AHEAD:
                self._delay = packet.pts - packet.dts
            packet.pts = packet.dts + self._delay
        before, self._last = self._last, packet.dts * float(packet.time_base)
        return before is not None and not -_BACK <= self._last - before <= _AHEAD


class Timeline:
    """Moves the packets of one stream, picture or sound, by the offset of their part."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self._clock = parts, StreamClock()
        self._offset, self._position = Fraction(0), 0
        self._started = False

    def restamp(self, packet: Any) -> Any:
        if len(self._parts) < 2:
            return packet
        self._position = packet.pos or self._position
        if self._clock.advance(packet) or not self._started:
            nearest = min(self._parts, key=lambda part: abs(part.position - self._position))
            self._offset, self._started = nearest.offset, True
        shift_packet(packet, self._offset)
        return packet


def shift_packet(packet: Any, seconds: Fraction) -> None:
    ticks = round(seconds / packet.time_base)
    if packet.pts is not None:
        packet.pts += ticks
    if packet.dts is not None:
        packet.dts += ticks
