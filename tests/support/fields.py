"""H.264 that stores each field as a picture, as camcorders do and no encoder of FFmpeg does."""

import re
from fractions import Fraction

import av
import numpy as np

_GROUP = 8


def _golomb(number):
    return f"{number + 1:b}".zfill(2 * (number + 1).bit_length() - 1)


def _aligned(bits):
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def _unit(kind, content):
    return bytes([0, 0, 0, 1, 0x60 | kind]) + re.sub(rb"\0\0(?=[\0-\3])", b"\0\0\3", content)


def _parameter_sets(width, height):
    """The syntax is that of H.264's sections 7.3.2.1 and 7.3.2.2, for 25 frames a second."""
    sizes = _golomb(width // 16 - 1) + _golomb(height // 32 - 1)
    timing = f"00001{1:032b}{50:032b}10000"
    sequence = bytes([77, 0, 30]) + _aligned(f"11{_golomb(2)}{_golomb(1)}0{sizes}00101{timing}1")
    return _unit(7, sequence) + _unit(8, _aligned("11001110001110001"))


def _field(grey, number, is_bottom):
    """One slice of uncompressed macroblocks."""
    is_start = number % _GROUP == 0 and not is_bottom
    marking = f"{_golomb(number // _GROUP)}00" if is_start else "0"
    bits, content = f"1{_golomb(7)}1{number % _GROUP:04b}1{is_bottom}{marking}1", b""
    for row in np.split(grey[is_bottom::2].clip(16, 235), len(grey) // 32):
        for block in np.split(row, grey.shape[1] // 16, axis=1):
            content += _aligned(bits + _golomb(25)) + block.tobytes() + b"\x80" * 128
            bits = ""
    return _unit(5 if is_start else 1, content + b"\x80")


def write_fields(path, frames, stamps_each_field):
    """The frames' heights are multiples of 32."""
    height, width = frames.shape[1:3]
    with av.open(str(path), "w", "mpegts") as container:
        stream = container.add_stream("h264", 25, width=width, height=height)
        for number, frame in enumerate(frames):
            top, bottom = (_field(frame[..., 0], number, half) for half in (0, 1))
            top = _parameter_sets(width, height) + top
            for half, content in enumerate([top, bottom] if stamps_each_field else [top + bottom]):
                packet = av.Packet(content)
                packet.stream, packet.time_base = stream, Fraction(1, 50)
                packet.pts = packet.dts = 2 * number + half
                container.mux(packet)
    return path
