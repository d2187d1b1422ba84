"""Tables of things by name, and the plugins that add to them. Importing this needs no torch."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn, TypeVar

from mattekd.errors import BadValueError, MattekdError, suggestion
from mattekd.paths import user_path

T = TypeVar("T")
PLUGINS: dict[str, ModuleType] = {}
"""Those of the command that is running, by their files."""


class Registry(dict[str, T]):
    """Entries in the order in which they were registered. A later one replaces its namesake."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self._noun = noun

    def __missing__(self, name: str) -> NoReturn:
        raise BadValueError(
            f"{self._noun} '{name}' is none of {', '.join(self)}.{suggestion(name, self)} "
            "One of your own needs its --plugin."
        )


def load_plugins(files: Iterable[str]) -> None:
    """Run users' files, for what they register."""
    PLUGINS.clear()
    for file in files:
        path = user_path(file)
        spec = importlib.util.spec_from_file_location(f"mattekd_plugin_{path.stem}", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise MattekdError(f"--plugin: {path} is not a .py file.")
        sys.modules[spec.name] = PLUGINS[file] = importlib.util.module_from_spec(spec)
        # Not the loader's `exec_module`, whose cache misses an edit within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(PLUGINS[file]))


def code_of(module: ModuleType) -> str:
    """Return a checksum of a user's file, and of the user's other files that it imports."""
    sources: dict[ModuleType, bytes] = {}
    waiting = [module]
    while waiting:
        current = waiting.pop()
        sources[current] = source = Path(current.__file__ or "").read_bytes()
        imported = (sys.modules.get(name) for name in _imports(source, current.__package__))
        waiting += [each for each in imported if each and each not in sources and _is_own(each)]
    return hashlib.sha256(repr(sorted(sources.values())).encode()).hexdigest()


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _is_own(module: ModuleType) -> bool:
    file, package = Path(getattr(module, "__file__", None) or ""), module.__name__.split(".")[0]
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_known = package == "mattekd" or package in sys.stdlib_module_names
    return file.suffix == ".py" and not is_installed and not is_known
