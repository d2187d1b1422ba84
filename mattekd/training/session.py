"""One training from start to end: join the job, run its stages, and leave."""

import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext

import numpy as np
import psutil

from mattekd.config.settings import Settings
from mattekd.console import abort
from mattekd.errors import MattekdError, first_line
from mattekd.exiting import ending_at_once
from mattekd.registry import load_plugins
from mattekd.training.compiling import SECONDS_TO_COMPILE
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.failures import explain
from mattekd.training.distributed.launch import Launch
from mattekd.training.distributed.stopping import ORPHANED, Stopper
from mattekd.training.result import Callback, TrainingResult
from mattekd.training.stages import run_stages


class Session:
    """A command owns its process, and ends it on a failure. `in_process`, it raises instead."""

    def __init__(
        self,
        stages: Mapping[str | None, Settings],
        launch: Launch,
        launchers: list[psutil.Process],
        started: float,
        in_process: bool = False,
    ) -> None:
        self._stages, self._in_process = stages, in_process
        self._rank = launch.rank if launch.world_size > 1 else None
        first = next(iter(stages.values()))
        timeout = first.distributed_timeout
        if any(each.compile for each in stages.values()):
            timeout += SECONDS_TO_COMPILE
        try:
            with nullcontext() if in_process else ending_at_once():
                self._cluster = Cluster(launch, timeout, in_process)
        except MattekdError as error:
            if in_process:
                raise
            abort(str(error), self._rank)
        deadline = None if first.max_minutes is None else started + 60 * first.max_minutes
        self._stopper = Stopper(self._cluster, launchers, deadline)
        self._callback: Callback | None = None
        self._callback_error: Exception | None = None

    def run(self, plugins: Sequence[str], callback: Callback | None = None) -> TrainingResult:
        cluster, stopper, self._callback = self._cluster, self._stopper, callback
        with ExitStack() as cleanup:
            cleanup.callback(cluster.leave)
            try:
                with stopper.catching_signals(self._in_process):
                    with cluster.together("loading --plugin"):
                        load_plugins(plugins)
                    result = run_stages(self._stages, cluster, stopper, self._report)
                    signals = cluster.gather(stopper.received)
                    failure = cluster.broadcast(self._callback_failure())
                    cluster.close()
            except Exception as error:
                message = explain(error, cluster.watchdog, print_faults=not self._in_process)
                if not self._in_process:
                    abort(message, self._rank)
                raise MattekdError(message) from error
        if self._in_process:
            self._pass_on(next(filter(None, signals), None), failure)
        return result

    def _report(self, step: int, values: Mapping[str, float]) -> None:
        if self._callback is None or self._cluster.rank > 0 or self._callback_error:
            return
        try:
            answer = self._callback(step, dict(values))
        except Exception as error:
            self._callback_error = error
            self._stopper.request("the callback raised an exception")
        else:
            # Not any true value: a lambda that writes to a file returns a count.
            if isinstance(answer, bool | np.bool_) and answer:
                self._stopper.request("the callback asked for it")

    def _callback_failure(self) -> str | None:
        error = self._callback_error
        return None if error is None else f"{type(error).__name__}: {first_line(error)}"

    def _pass_on(self, received: signal.Signals | None, callback_failure: str | None) -> None:
        """Raise what was held back until the run was saved, or a sweep would start its next."""
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        if received is not None:
            signal.raise_signal(received)
        if self._callback_error is not None:
            raise self._callback_error
        if callback_failure is not None:
            raise MattekdError(f"The callback on rank 0 raised {callback_failure}")
        if self._stopper.reason == ORPHANED:
            raise MattekdError(f"The run was saved and stopped, since {ORPHANED}.")
