"""Errors that a user can act on, and the phrases they are made of."""

import difflib
import importlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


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
        raise MattekdError(
            f'This needs {error.name}. In mattekd\'s folder, run: pip install ".[{extra}]"'
        ) from error
