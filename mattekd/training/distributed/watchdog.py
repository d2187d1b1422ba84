"""Ending a job that has stopped making progress, and finding the rank that is to blame."""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from mattekd.console import abort
from mattekd.errors import listing

log = logging.getLogger(__name__)

_SILENT_TICKS = 5
_LOOK_TICKS = 8
_ANSWER_SECONDS = 1.0


class Watchdog:
    """Tells the other ranks what this one is doing, and ends it if that stops changing."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: float,
        in_process: bool = False,
    ) -> None:
        """`in_process`, with no other rank to wait for, it only warns: the process is not ours."""
        self._only_warns = in_process and world_size == 1
        self._store, self._rank, self._world_size, self._timeout = store, rank, world_size, timeout
        self._tick = min(timeout / 40, 0.5)
        self._notes, self.activity = 0, "starting"
        self._failure: str | None = None
        self._closed = threading.Event()
        # Two threads, because a call to the store blocks for as long as rank 0 is stalled.
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._watch, self._tell)]
        for thread in self._threads:
            thread.start()

    def note(self, activity: str) -> None:
        """Record progress. All ranks make the same notes, so the one with the fewest is behind."""
        self._notes, self.activity = self._notes + 1, activity

    def report_failure(self, message: str) -> None:
        """Leave the reason for this rank's exit where the others will look for it."""
        self._failure = message
        if self._world_size > 1:
            time.sleep(2 * self._tick)

    def explain_lost_contact(self) -> str:
        """Name the rank whose exit broke a collective."""
        early = self._blame(only_failures=True)
        if early is None:
            time.sleep((_SILENT_TICKS + 1) * self._tick)
        return f"Lost contact with another rank. {early or self._blame()}"

    def look_after_peers(self) -> None:
        """For NCCL, whose collectives go on waiting for a rank that has gone. gloo's raise."""
        if self._world_size > 1:
            self._threads.append(threading.Thread(target=self._look, daemon=True))
            self._threads[-1].start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_ANSWER_SECONDS)

    def _watch(self) -> None:
        # A little early, to leave time for finding the cause and passing it on.
        patience = self._timeout - 5 * self._tick
        seen, idle, before = self._notes, 0.0, time.monotonic()
        while not self._closed.wait(self._tick):
            now = time.monotonic()
            # A long gap between ticks means that the scheduler had suspended the job.
            idle = idle + min(now - before, 4 * self._tick) if seen == self._notes else 0.0
            seen, before = self._notes, now
            if idle >= patience:
                limit = f"No progress within --distributed-timeout ({self._timeout:g} s)"
                if self._only_warns:
                    log.warning("%s, while %s.", limit, self.activity)
                    idle = 0.0
                    continue
                if self._world_size == 1:
                    abort(f"{limit}, while {self.activity}.", None)
                message = f"{limit}. {self._blame()}"
                self.report_failure(message)
                abort(message, self._rank)

    def _look(self) -> None:
        seen, before, named = self._notes, dict[str, float](), set[str]()
        while not self._closed.wait(_LOOK_TICKS * self._tick):
            waiting, seen = seen == self._notes and self._failure is None, self._notes
            statuses = self._statuses() if waiting else []
            if failed := [status for status in statuses if status["failure"]]:
                cause = f"Rank {failed[0]['who']} failed: {failed[0]['failure']}"
                abort(f"Lost contact with another rank. {cause}", self._rank)
            silent = {
                f"Rank {each['who']} has been silent for seconds, while {each['activity']}."
                for each in statuses
                if before.get(each["who"]) == each["time"]
            }
            if waiting and not statuses and not self._closed.is_set():
                silent = {"Rank 0 does not answer."}
            # Only a notice: a rank is also silent while a long call holds Python's lock.
            for text in sorted(silent - named):
                log.warning("%s If it has died, the job ends at --distributed-timeout.", text)
            before, named = {each["who"]: each["time"] for each in statuses}, silent

    def _tell(self) -> None:
        host = socket.gethostname()
        with suppress(RuntimeError):  # Rank 0 has gone; the main thread will find that out.
            while self._world_size > 1 and not self._closed.is_set():
                status = {
                    "who": f"{self._rank} on {host}",
                    "time": time.time(),
                    "notes": self._notes,
                    "activity": self.activity,
                    "failure": self._failure,
                }
                self._store.set(f"status/{self._rank}", json.dumps(status))
                self._closed.wait(self._tick)

    def _blame(self, only_failures: bool = False) -> str | None:
        statuses = self._statuses()
        if not statuses:
            return "Rank 0 does not answer."
        if failed := [status for status in statuses if status["failure"]]:
            return f"Rank {failed[0]['who']} failed: {failed[0]['failure']}"
        if only_failures:
            return None
        quietest = min(statuses, key=lambda status: status["time"])
        silence = max(status["time"] for status in statuses) - quietest["time"]
        if silence > _SILENT_TICKS * self._tick:
            return f"Rank {quietest['who']} died or was stopped while {quietest['activity']}."
        fewest = min(status["notes"] for status in statuses)
        behind = [status for status in statuses if status["notes"] == fewest]
        who = listing([status["who"] for status in behind], limit=4)
        return f"Furthest behind is rank {who}, which is {behind[0]['activity']}."

    def _statuses(self) -> list[dict[str, Any]]:
        statuses: list[dict[str, Any]] = []

        def read() -> None:
            with suppress(RuntimeError):
                keys = [f"status/{rank}" for rank in range(self._world_size)]
                statuses.extend([json.loads(value) for value in self._store.multi_get(keys)])

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        reader.join(_ANSWER_SECONDS)
        return statuses
