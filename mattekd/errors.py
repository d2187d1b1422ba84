"""Errors that a user can act on, and the phrases they are made of."""

import difflib
import importlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_EXTRAS = {"av": "video", "onnx": "onnx", "onnxruntime": "onnx", "transformers": "foundation"}
# What torch, ONNX Runtime, OpenCV and FFmpeg say, none of which raises MemoryError.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "cannot allocate memory",
    "failed to allocate",
    "out of memory",
    "bad_alloc",
    "insufficient memory",
    "memoryerror",
)


class MattekdError(Exception):
    """A problem with the user's input or machine. Commands print it without a traceback."""


class BadValueError(MattekdError, ValueError):
    """A name or a number that cannot be used, whether it came from a flag, a file or a call."""


@contextmanager
def blaming(before: str, after: str = "") -> Iterator[None]:
    """Put the setting or the advice that belongs to them round the block's errors."""
    try:
        yield
    except MattekdError as error:
        raise MattekdError(f"{before}{error}{after}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean …?" for the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def listing(items: Collection[object], limit: int = 8) -> str:
    """Join the first few items, and count the rest."""
    shown = ", ".join(str(item) for item in list(items)[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def first_line(error: BaseException) -> str:
    """Return the gist of another library's exception."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(module: str, extra: str) -> Any:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MattekdError(how_to_install(error.name, extra)) from error


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY)


def describe(error: BaseException) -> str | None:
    """Return one line for an error that the user can act on, and None for any other."""
    if isinstance(error, MattekdError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Ask for smaller frames, or for fewer of them at once."
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return how_to_install(error.name, _EXTRAS[error.name])
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # Path.resolve
        return f"{error}."
    if isinstance(error, OSError):
        return f"{error.filename}: {first_line(error)}." if error.filename else first_line(error)
    return None


def how_to_install(package: str | None, extra: str) -> str:
    return f'This needs {package}. In mattekd\'s folder, run: pip install ".[{extra}]"'
