"""How many unreadable files a run puts up with."""

from collections.abc import Iterable

from mattekd.errors import MattekdError

_ALWAYS_ALLOWED = 3
"""Among few samples, one unlucky file would be a large share."""


def by_file(problems: Iterable[str]) -> dict[str, str]:
    """Keep one message for each file. A message names its file, and then the cause."""
    return {problem.partition(": ")[0]: problem for problem in problems}


def require_readable(problems: Iterable[str], read: int, share: float) -> None:
    """Raise if too many files failed, beside so many samples that were read."""
    files = list(by_file(problems).values())
    if len(files) > (min(_ALWAYS_ALLOWED + share * read, read) if share else 0):
        raise MattekdError(
            f"{files[-1]} That makes {len(files)} unreadable file(s) beside {read} good samples, "
            "past --max-unreadable-share. `mattekd check-data` lists all bad files."
        )
