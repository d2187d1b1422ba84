"""In the checkout, `import model.x` gives the module `mattekd.model.x`, and not a second copy."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def share_modules(package: str) -> None:
    """Take a package's `__name__`. If that is its short name, hand out the modules of the long."""
    if not package.startswith("mattekd."):
        sys.meta_path.insert(0, _ShortNames(package))
        sys.modules[package] = import_module(f"mattekd.{package}")


class _ShortNames(MetaPathFinder, Loader):
    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.startswith(self._prefix) and find_spec(f"mattekd.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Python's import returns what it finds in sys.modules after this call.
        sys.modules[module.__name__] = import_module(f"mattekd.{module.__name__}")
