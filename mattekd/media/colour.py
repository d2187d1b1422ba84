"""Colour profiles of pictures, and colour tags of video."""

import functools
import io
import math
import threading
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from mattekd.errors import require

# Code points of ITU-T H.273, and FFmpeg's for the range.
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3.
_HDR_TRANSFERS = (16, 18)  # PQ and HLG.
LIMITED_RANGE = 1
_BLOCK = (64, 256, 3)


class ColourTags(NamedTuple):
    """What a video's numbers mean, under FFmpeg's names. By default, BT.709."""

    colorspace: int = _BT709
    color_range: int = LIMITED_RANGE
    color_primaries: int = _BT709
    color_trc: int = _BT709

    @property
    def gamut(self) -> tuple[int, int]:
        """The primaries and the transfer. Those that players show much as sRGB count as BT.709."""
        return (
            self.color_primaries if self.color_primaries in _WIDE_PRIMARIES else _BT709,
            self.color_trc if self.color_trc in _HDR_TRANSFERS else _BT709,
        )

    @property
    def is_wide(self) -> bool:
        """Whether it is HDR or has a wide gamut, and so must be converted for a network."""
        return self.gamut != SRGB.gamut


SRGB, UNTAGGED = ColourTags(), ColourTags(_UNSPECIFIED, 0, _UNSPECIFIED, _UNSPECIFIED)


def tags_of(frame: Any) -> ColourTags:
    """Return a decoded frame's tags. Where it has none, return what players assume."""
    primaries, transfer = (
        _BT709 if tag <= _UNSPECIFIED or tag == 3 else tag  # 0 and 3 are reserved.
        for tag in (int(frame.color_primaries), int(frame.color_trc))
    )
    if frame.format.is_rgb or frame.format.has_palette:
        return ColourTags(color_primaries=primaries, color_trc=transfer)
    return ColourTags(matrix_of(frame), frame.color_range or LIMITED_RANGE, primaries, transfer)


def matrix_of(frame: Any) -> int:
    """Return the matrix of a YUV frame. Players take an untagged one for BT.709 if it is HD."""
    if frame.colorspace not in (0, _UNSPECIFIED, 3):
        return int(frame.colorspace)
    return _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601


def convert_gamut(pixels: np.ndarray, source: ColourTags, target: ColourTags) -> np.ndarray:
    """Take 16-bit RGB to other primaries and another transfer. HDR's reference white is white."""
    av, (reformatter, lock) = require("av", "video"), _reformatter(source.gamut, target.gamut)
    # FFmpeg takes seconds to build its table anew for each size, so it sees one size only.
    blocks = np.pad(pixels.ravel(), (0, -pixels.size % math.prod(_BLOCK))).reshape(-1, *_BLOCK)
    with lock:
        for block in blocks:
            frame = av.VideoFrame.from_ndarray(block, "rgb48le")
            frame.color_primaries, frame.color_trc = source.gamut
            block[:] = reformatter.reformat(
                frame, dst_color_primaries=target.gamut[0], dst_color_trc=target.gamut[1], threads=1
            ).to_ndarray()
    return blocks.ravel()[: pixels.size].reshape(pixels.shape)


@functools.cache
def _reformatter(*_gamuts: tuple[int, int]) -> tuple[Any, threading.Lock]:
    return require("av", "video").video.reformatter.VideoReformatter(), threading.Lock()


def in_srgb(image: Image.Image) -> Image.Image:
    """Apply an RGB, grey or CMYK picture's colour profile, if it has one."""
    profile = image.info.get("icc_profile")
    transform = _transform_to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    return image if transform is None else transform.apply(image)


@functools.lru_cache(32)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None  # Viewers, too, pass over a profile that is damaged or is for another mode.
    # Most profiles are sRGB under one of its many names, and applying them only costs time.
    cube = np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)
    probe = Image.fromarray(cube).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > 1 else None
