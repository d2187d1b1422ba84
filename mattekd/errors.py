"""Errors that a user can act on, and the phrases they are made of."""

import difflib
from collections.abc import Collection, Iterable


class MattekdError(Exception):
    """A problem with the user's input or machine. Commands print it without a traceback."""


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
