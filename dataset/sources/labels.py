"""A teacher's mattes of footage, stored for reuse. docs/footage.md describes the format."""

import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import cv2
import numpy as np

from mattekd.dataset.sources.identity import frames_id
from mattekd.errors import MattekdError, first_line
from mattekd.media.footage import Footage, Piece
from mattekd.media.readers import resized
from mattekd.storage import atomic

FORMAT_VERSION = 2
LABEL_SIZE = 512
"""The long side at which the published teachers do best."""
_STEP = 32
"""Sides are stretched to a multiple, since torch prepares its kernels anew for each size."""
_SUFFIXES = {"img": ".jpg", "fgr": ".jpg", "pha": ".png"}
_DAMAGE = (OSError, BadZipFile, KeyError, EOFError, ValueError, RuntimeError)
_V1_BYTES = 2**16
_JPEG_ERROR = 8
"""The most that storing a picture changes the mean of 16 × 16 pixels."""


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

    def __init__(self, root: Path, teacher: str, footage: Footage) -> None:
        """`teacher` tells this teacher's labels from another's."""
        self.folder, self.footage = root / f"v{FORMAT_VERSION}-{teacher}", footage
        self._v1_folder = root / f"v1-{teacher}"

    def path(self, piece: Piece) -> Path:
        return self.folder / f"{frames_id(self.footage, *piece)}.zip"

    def has(self, piece: Piece, every_byte: bool) -> bool:
        """Whether a piece's labels are there, and not cut off or, by their checksums, damaged."""
        try:
            with ZipFile(self.path(piece)) as archive:
                complete = len(archive.namelist()) == len(_SUFFIXES) * len(piece.numbers)
                return complete and not (every_byte and archive.testzip())
        except _DAMAGE:
            return False

    def write(self, piece: Piece, frames: Iterable[Labelled]) -> None:
        atomic.write_file(self.path(piece), encoded(frames))

    def read(self, piece: Piece, places: Iterable[int]) -> dict[int, Labelled]:
        """Return frames by their places within the piece."""
        path = self.path(piece)
        try:
            return _frames(path, places)
        except _DAMAGE as error:
            with suppress(OSError):
                if not isinstance(error, OSError):  # The disk may only be away for a moment.
                    path.unlink()
            raise MattekdError(
                f"Cannot read {path}, the labels of {self.footage.file(piece.clip)}: "
                f"{first_line(error)}. They are made again when a run starts."
            ) from error

    def take_over(self, piece: Piece, pictures: Sequence[np.ndarray]) -> bool:
        """Link to the labels of version 1, if they show these pictures: their names can collide."""
        with suppress(*_DAMAGE):
            stored = _frames(path := self._v1_path(piece), range(len(pictures)))
            if all(_shows(stored[place].img, each) for place, each in enumerate(pictures)):
                self.folder.mkdir(exist_ok=True)
                os.link(path, self.path(piece))
                return True
        return False

    def _v1_path(self, piece: Piece) -> Path:
        digest = hashlib.sha256(repr(piece.numbers).encode())
        with self.footage.file(piece.clip).open("rb") as file:
            digest.update(file.read(_V1_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _V1_BYTES, 0))
            digest.update(file.read() + str(size).encode())
        return self._v1_folder / f"{digest.hexdigest()[:32]}.zip"


def shown_to_teacher(footage: Footage, piece: Piece) -> list[np.ndarray]:
    size = footage.size(piece.clip)
    scale = min(LABEL_SIZE / max(size), 1)
    width, height = (max(round(side * scale / _STEP), 1) * _STEP for side in size)
    return list(footage.read(piece, (width, height)))


def encoded(frames: Iterable[Labelled]) -> bytes:
    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for number, frame in enumerate(frames):
            for (layer, suffix), pixels in zip(_SUFFIXES.items(), frame, strict=True):
                file = cv2.imencode(suffix, pixels[..., ::-1])[1]
                archive.writestr(f"{layer}/{number}{suffix}", file.tobytes())
    return content.getvalue()


def _shows(stored: np.ndarray, picture: np.ndarray) -> bool:
    size = picture.shape[1] // 16, picture.shape[0] // 16
    ours, theirs = (resized(each, size).astype(int) for each in (stored, picture))
    return stored.shape == picture.shape and abs(ours - theirs).max() <= _JPEG_ERROR


def _frames(path: Path, places: Iterable[int]) -> dict[int, Labelled]:
    with ZipFile(path) as archive:
        return {place: _frame(archive, place) for place in set(places)}


def _frame(archive: ZipFile, place: int) -> Labelled:
    def layer(name: str) -> np.ndarray:
        file = np.frombuffer(archive.read(f"{name}/{place}{_SUFFIXES[name]}"), np.uint8)
        pixels = np.asarray(cv2.imdecode(file, cv2.IMREAD_UNCHANGED))
        return pixels[..., None] if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

    return Labelled(*map(layer, Labelled._fields))
