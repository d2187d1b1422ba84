"""Writing so that a file or folder appears whole or not at all."""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image, PngImagePlugin

from mattekd.errors import MattekdError, first_line
from mattekd.storage.outputs import MARK, nearest_existing

_PARTIAL = ".partial-"


def write_file(path: Path, content: bytes) -> None:
    """Create or replace a file."""
    with staged(path) as partial:
        _write_through(partial, content)


def write_picture(path: Path, picture: Image.Image) -> None:
    """Write in the format that the suffix names."""
    with staged(path) as partial:
        save_picture(picture, partial, path)


def save_picture(picture: Image.Image, partial: Path, path: Path, **options: int) -> None:
    kind, mark = picture_format(path), PngImagePlugin.PngInfo()
    mark.add_text("comment", MARK)
    options |= {"quality": 95} if kind in ("JPEG", "WEBP") else {}
    picture.save(partial, kind, pnginfo=mark, **options)


def picture_format(path: Path) -> str:
    """Return Pillow's name for the format that a suffix asks for."""
    kind = Image.registered_extensions().get(path.suffix.lower(), "")
    if kind not in ("PNG", "JPEG", "WEBP", "TIFF"):
        raise MattekdError(f"{path} must end in .png, .jpg, .webp or .tif.")
    return kind


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Create a folder of files."""
    with staged(path) as partial:
        partial.mkdir()
        for name, content in files.items():
            _write_through(partial / name, content)
        _sync_folder(partial)


def remove_folder(path: Path) -> None:
    """Delete a folder without ever leaving a part of it under its name."""
    _discard(path.rename(_partial_in(path.parent)))


def new_archive(folder: Path) -> Path:
    """Create the next `earlier-N` in a folder, for the files that a new run would replace."""
    names = (folder / f"earlier-{number}" for number in itertools.count(1))
    archive = next(name for name in names if not name.exists())
    archive.mkdir()
    return archive


def sweep(folder: Path) -> None:
    """Delete what interrupted writes left behind."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        _discard(leftover)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a name to write to, which takes the place of `path` if the block ends well."""
    partial = _partial_in(path.parent)
    try:
        yield partial
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, partial)
        _sync_folder(path.parent)
    except OSError as error:
        raise MattekdError(
            f"Cannot write {path}: {first_line(error)}. What was saved before is unchanged."
        ) from error
    finally:
        _discard(partial)


@contextmanager
def staged_folder(path: Path, outdated: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a folder whose files go into `path`, and `outdated` out, if the block ends well."""
    partial = _partial_in(path)
    try:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(0, "it is not a folder")
        partial.mkdir()
        yield partial
        path.mkdir(parents=True, exist_ok=True)
        for entry in list(partial.iterdir()):
            _replace(path / entry.name, entry)
        for file in outdated:
            file.unlink(missing_ok=True)
    except OSError as error:
        raise MattekdError(f"Cannot write {path}: {first_line(error)}.") from error
    finally:
        _discard(partial)


def _replace(path: Path, partial: Path) -> None:
    with suppress(OSError):  # There may be no such file, or no modes on this disk.
        shutil.copymode(path, partial)  # A private file stays private.
    partial.replace(path)


def _partial_in(folder: Path) -> Path:
    """Return a hidden name on the disk of `folder`, which a failed write need not create."""
    return nearest_existing(folder) / f"{_PARTIAL}{uuid.uuid4().hex}"


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _discard(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
