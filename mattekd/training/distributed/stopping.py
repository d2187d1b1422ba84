"""Requests to stop: signals, a STOP file, the clock, a callback, and the launcher's death."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mattekd.exiting import stop_signals
from mattekd.training.distributed.cluster import Cluster

ORPHANED = "the launcher has ended"


class Stopper:
    """Collects this rank's reasons to stop, so that all ranks can stop at the same point."""

    def __init__(
        self, cluster: Cluster, launchers: list[psutil.Process], deadline: float | None
    ) -> None:
        self._cluster, self._launchers, self._deadline = cluster, launchers, deadline
        self._request: str | None = None
        self.received: signal.Signals | None = None
        self.reason: str | None = None
        """Set once the ranks have agreed to stop."""

    @contextmanager
    def catching_signals(self, in_process: bool = False) -> Iterator[None]:
        """`in_process`, give the handlers back, and on one rank obey a second Ctrl-C at once."""

        def remember(number: int, _frame: object) -> None:
            if (
                in_process
                and self._cluster.world_size == 1
                and number == self.received == signal.SIGINT
            ):
                raise KeyboardInterrupt
            self.received = signal.Signals(number)

        numbers = [*stop_signals(), signal.SIGUSR1]
        if threading.current_thread() is not threading.main_thread():
            numbers = []  # Python gives signals to the main thread only.
        before = {number: signal.signal(number, remember) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                # Launchers repeat their signal, which must not spoil an exit that is under way.
                signal.signal(
                    number, signal.SIG_IGN if self.received and not in_process else handler
                )

    def request(self, reason: str) -> None:
        """Have the ranks stop when they next agree."""
        self._request = reason

    def agree(self, stop_file: Path) -> bool:
        """Return whether any rank wants to stop. A collective."""
        if self.reason is None:
            own = self._own_reason(stop_file)
            if self._cluster.any(own is not None):
                self.reason = next(reason for reason in self._cluster.gather(own) if reason)
        return self.reason is not None

    def _own_reason(self, stop_file: Path) -> str | None:
        if self.received:
            return f"rank {self._cluster.rank} received {self.received.name}"
        if self._request:
            return self._request
        if self._deadline is not None and time.time() >= self._deadline:
            return "--max-minutes have passed"
        if self._cluster.leads_node and stop_file.exists():
            return f"{stop_file} was found"
        if not all(map(_alive, self._launchers)):
            return ORPHANED
        return None


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
