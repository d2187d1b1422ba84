"""Paths as users type them."""

import os
import re
from pathlib import Path

from mattekd.errors import BadValueError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. `Path.expanduser` raises on a name such as ~old, which a shell leaves alone."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError as error:
        raise BadValueError(
            f"{os.fspath(path)!a} is no file name in {error.encoding}, the encoding of this locale"
        ) from None
    return Path(os.path.expanduser(path))  # noqa: PTH111


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name
