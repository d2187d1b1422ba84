"""Paths as users type them."""

import os
import re
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. `Path.expanduser` raises on a name such as ~old, which a shell leaves alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def natural_order(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name
