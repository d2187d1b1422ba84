"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. `Path.expanduser` raises on a name such as ~old, which a shell leaves alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
