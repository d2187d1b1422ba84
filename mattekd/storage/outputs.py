"""The check that every command makes before it writes: no output may cost the user a file."""

import os
import re
import stat
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path

from mattekd.errors import MattekdError

Files = Mapping[str, Path | Iterable[Path] | None]
"""Paths under the name that the user knows them by, such as a flag. None is a flag not given."""

MARK = "Made by mattekd"
"""Every result whose name the user may not have chosen says this, near its start or its end."""
# Earlier releases worded it in several ways, and a JSON has the version under this key.
_MARKS = re.compile(rb'(Made|Matted|found) by mattekd|\Amattekd doctor\n|"mattekd": "\d')
_MARKED_BYTES = 8192

CHECKPOINT_MANIFEST = "checkpoint.json"
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".onnx", ".bits")


def check_outputs(outputs: Files, inputs: Files, *, writes_weights: bool = False) -> None:
    """Refuse outputs that would replace an input, one another or weights, or cannot be written.

    Give the files that are really written and read: for a folder of frames, each frame. A folder
    among `inputs` protects only its own name. `writes_weights` says that the outputs are weights
    themselves, and so may replace earlier ones that are not inputs.
    """
    outputs = {name: _as_list(paths) for name, paths in outputs.items()}
    check_distinct(outputs, inputs)
    folders: set[Path] = set()
    for name, path in _each(outputs):
        check_replaceable(name, path)
        if path.exists() and path.suffix.lower() in _WEIGHTS_SUFFIXES and not writes_weights:
            raise MattekdError(
                f"{name}: {path} holds weights, and would be overwritten. Choose another name."
            )
        if path.parent not in folders:
            folders.add(path.parent)
            check_folder(name, path.parent)


def check_ours(name: str, paths: Iterable[Path]) -> None:
    """Refuse to replace a user's file under a name that mattekd has chosen."""
    for path in paths:
        if os.path.lexists(path) and not is_ours(path):
            raise MattekdError(
                f"{name}: {path} is not an earlier result, and would be overwritten. "
                "Move it away, or choose another name."
            )


def is_ours(path: Path) -> bool:
    """Whether a file is a result of mattekd's, by its mark."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
        file.seek(max(path.stat().st_size - _MARKED_BYTES, 0))
        return bool(_MARKS.search(start + file.read()))


def check_replaceable(name: str, path: Path) -> None:
    """Refuse what a whole new file must not take the place of.

    A link is not written through either: it may lead to an original, or to an open stream.
    """
    if path.is_symlink():
        raise MattekdError(f"{name}: {path} is a link. Remove it, or name a plain file.")
    if not path.exists():
        return
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "a device or a pipe"
        raise MattekdError(f"{name}: {path} is {kind}. Name a file.")
    if not path.stat().st_mode & _WRITABLE:  # A rename would not ask.
        raise MattekdError(f"{name}: {path} is write-protected. Choose another name.")


def check_distinct(outputs: Files, inputs: Files) -> None:
    """Refuse files or folders that are inputs too, or that are named twice."""
    taken = {_identity(path): f"an input ({name})" for name, path in _each(inputs)}
    for name, path in _each(outputs):
        identity = _identity(path)
        if identity in taken:
            raise MattekdError(
                f"{name}: {path} is {taken[identity]}, and would be overwritten. "
                "Choose another name."
            )
        taken[identity] = f"another output ({name})"


def check_folder(name: str, path: Path) -> None:
    """Refuse a folder, which need not exist yet, that no output can go into."""
    folder = nearest_existing(path)
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "is a link that leads nowhere"
        raise MattekdError(f"{name}: Cannot write into {path}: {folder} {fault}.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise MattekdError(f"{name}: Cannot write into {path}: {folder} is read-only.")
    if (folder / CHECKPOINT_MANIFEST).exists() and (folder / "weights.safetensors").exists():
        raise MattekdError(f"{name}: Nothing may be written inside an engine checkpoint: {folder}.")


def nearest_existing(path: Path) -> Path:
    """Return `path`, or the nearest of its parents that exists, if only as a link."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def _as_list(paths: Path | Iterable[Path] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths or ())


def _each(files: Files) -> Iterator[tuple[str, Path]]:
    return ((name, path) for name, paths in files.items() for path in _as_list(paths))


def _identity(path: Path) -> Hashable:
    """Return what two names of one file share, through links, mounts and a disk blind to case."""
    real = os.path.realpath(path)
    try:
        status = Path(real).stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino
