"""Paths as users type them."""

import os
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
