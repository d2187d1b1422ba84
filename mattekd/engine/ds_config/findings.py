"""All that is wrong with one JSON, or passed over in it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


class Findings:
    """Collected while the file is read, so that one launch shows all of them."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.problems: list[str] = []
        self.notices: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except MattekdError as error:
            self.problems.append(str(error))

    def report(self) -> None:
        """Raise the problems or, if there are none, print the notices."""
        if len(self.problems) > 1:
            lines = "".join(f"\n  - {problem}" for problem in self.problems)
            raise MattekdError(f"{self._path} has {len(self.problems)} problems:{lines}")
        for problem in self.problems:
            raise MattekdError(f"{self._path}: {problem}" if self._path else problem)
        for notice in self.notices:
            log.warning("%s: %s", self._path, notice)
