"""A teacher's mattes of footage, stored for reuse. docs/footage.md describes the format."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import cv2
import numpy as np

from mattekd.dataset.sources.pieces import Piece
from mattekd.errors import MattekdError, first_line
from mattekd.media.frames import open_frames
from mattekd.media.index import Clips
from mattekd.media.readers import resized
from mattekd.storage import atomic

FORMAT_VERSION = 1
LABEL_SIZE = 512
"""The long side at which the published teachers do best."""
_STEP = 32
"""Sides are stretched to a multiple, since torch prepares its kernels anew for each size."""
_SUFFIXES = {"img": ".jpg", "fgr": ".jpg", "pha": ".png"}
_GLIMPSE = 2**16


class Labelled(NamedTuple):
    """One frame, as (H, W, C) uint8."""

    img: np.ndarray
    fgr: np.ndarray
    pha: np.ndarray

    @property
    def has_person(self) -> bool:
        return bool(np.count_nonzero(self.pha > 127) > 0.01 * self.pha.size)

    @property
    def has_clear_person(self) -> bool:
        """Whether the teacher found someone, and was sure of the outline."""
        solid = np.count_nonzero(self.pha > 240)
        unsure = np.count_nonzero(self.pha > 15) - solid
        return bool(solid > 0.02 * self.pha.size and unsure < 0.4 * solid)


class LabelStore:
    """One file for each piece. Its name follows from its content, so none is ever replaced."""

    def __init__(self, root: Path, teacher: str, footage: Clips) -> None:
        """`teacher` tells this teacher's labels from another's."""
        self.folder, self.footage = root / f"v{FORMAT_VERSION}-{teacher}", footage

    def path(self, piece: Piece) -> Path:
        digest = hashlib.sha256(repr(piece.numbers).encode())
        try:
            with self.footage.file(piece.clip).open("rb") as file:
                digest.update(file.read(_GLIMPSE))
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _GLIMPSE, 0))
                digest.update(file.read() + str(size).encode())
        except OSError as error:
            raise MattekdError(f"Cannot read {error.filename}: {first_line(error)}.") from error
        return self.folder / f"{digest.hexdigest()[:32]}.zip"

    def pictures(self, piece: Piece) -> Iterator[np.ndarray]:
        """Yield the frames that the teacher is to see."""
        source = open_frames(self.footage.frames(piece.clip, piece.numbers), "RGB")
        scale = min(LABEL_SIZE / max(source.size), 1)
        width, height = (max(round(side * scale / _STEP), 1) * _STEP for side in source.size)
        for frame in source.frames:
            yield resized(source.decode(frame, scale), (width, height))

    def write(self, piece: Piece, frames: Iterable[Labelled]) -> None:
        content = io.BytesIO()
        with ZipFile(content, "w") as archive:
            for number, frame in enumerate(frames):
                for (layer, suffix), pixels in zip(_SUFFIXES.items(), frame, strict=True):
                    encoded = cv2.imencode(suffix, pixels[..., ::-1])[1]
                    archive.writestr(f"{layer}/{number}{suffix}", encoded.tobytes())
        atomic.write_file(self.path(piece), content.getvalue())

    def read(self, piece: Piece, places: Iterable[int]) -> dict[int, Labelled]:
        """Return frames by their places within the piece."""
        path = self.path(piece)
        try:
            with ZipFile(path) as archive:
                return {place: _frame(archive, place) for place in set(places)}
        except (OSError, BadZipFile, KeyError) as error:
            raise MattekdError(
                f"Cannot read {path}, the labels of {self.footage.file(piece.clip)}: "
                f"{first_line(error)}. Missing labels are made when a run starts."
            ) from error


def _frame(archive: ZipFile, place: int) -> Labelled:
    def layer(name: str) -> np.ndarray:
        encoded = np.frombuffer(archive.read(f"{name}/{place}{_SUFFIXES[name]}"), np.uint8)
        pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED))
        return pixels[..., None] if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

    return Labelled(*map(layer, Labelled._fields))
