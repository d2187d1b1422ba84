"""Tables of things by name, and the plugins that add to them. Importing this needs no torch."""

import importlib.util
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from mattekd.errors import BadValueError, MattekdError, suggestion
from mattekd.paths import user_path

T = TypeVar("T")


class Registry(dict[str, T]):
    """Entries in the order in which they were registered. A later one replaces its namesake."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self._noun = noun

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that adds an entry."""

        def add(entry: T) -> T:
            self[name] = entry
            return entry

        return add

    def __missing__(self, name: str) -> NoReturn:
        raise BadValueError(
            f"{self._noun} '{name}' is none of {', '.join(self)}.{suggestion(name, self)} "
            "One of your own needs its --plugin."
        )


def load_plugin(file: str) -> None:
    """Run a user's file, for what it registers."""
    path = user_path(file)
    spec = importlib.util.spec_from_file_location(f"mattekd_plugin_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise MattekdError(f"--plugin: {path} is not a .py file.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
