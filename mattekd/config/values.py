"""Reading the text of a flag or a recipe as the type that it should have."""

from typing import Any, TypeVar

from mattekd.errors import MattekdError

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "some text",
}


def convert(text: object, kind: type[T], where: str) -> T:
    """Convert text to one of `KINDS`, or say that `where` is wrong."""
    if isinstance(text, list | dict):
        raise MattekdError(f"{where} takes a single value.")
    text = "" if text is None else str(text)
    read: Any = (lambda word: _BOOLEANS[word.lower()]) if kind is bool else kind
    try:
        if not text.strip():
            raise ValueError
        return read(text)
    except (KeyError, ValueError):
        raise MattekdError(f"{where} must be {KINDS[kind]}, not '{text}'.") from None


def words(text: str | None) -> list[str]:
    """Split a list that is written with commas, spaces or both."""
    return (text or "").replace(",", " ").split()
