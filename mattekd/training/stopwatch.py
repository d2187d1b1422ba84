"""Where an iteration's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

PARTS = ("data", "teacher", "student", "optimizer")


class Stopwatch:
    """Each moment counts for the innermost part that is being timed."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu, self._parts, self._since = on_gpu, list[str](), 0.0
        self._seconds, self._iterations = dict.fromkeys(PARTS, 0.0), 0
        self.names_parts = False
        """Whether to mark the parts in a profiler's trace."""

    @contextmanager
    def iteration(self, logged: bool) -> Iterator[None]:
        """Timing a GPU means waiting for it, so there only the logged iterations count."""
        self._parts = ["other"] if logged or not self._on_gpu else []
        self._iterations += len(self._parts)
        yield
        self._parts = []

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        with torch.profiler.record_function(part) if self.names_parts else nullcontext():
            outer = self._parts
            self._switch_to([*outer, part] if outer else [])
            yield
            self._switch_to(outer)

    def read(self) -> dict[str, float]:
        """Return each part's mean seconds an iteration since the last reading."""
        means = {part: self._seconds[part] / max(self._iterations, 1) for part in PARTS}
        self._seconds, self._iterations = dict.fromkeys(PARTS, 0.0), 0
        return means

    def _switch_to(self, parts: list[str]) -> None:
        if not parts:
            return
        if self._on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self._parts[-1] in PARTS:
            self._seconds[self._parts[-1]] += now - self._since
        self._parts, self._since = parts, now
