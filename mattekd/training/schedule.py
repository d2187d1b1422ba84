"""The schedule: how long it is, and where a run stands on it."""

import math
import time
from collections.abc import Callable, Mapping

from mattekd.config.ds_config import Json
from mattekd.engine.schedulers import schedule_of
from mattekd.training.checkpoints.state import RunState
from mattekd.training.plan import Plan


class Schedule:
    """It is measured in what ends the run, so that both end together: epochs, steps or minutes.

    Epochs count as many iterations as they had when the run began, whatever the batch is now.
    """

    def __init__(
        self, plan: Plan, state: RunState, section: Json, rates: Mapping[str, float], started: float
    ) -> None:
        """`started` is when the stage began to be set up, by `time.monotonic`."""
        self._plan, self._state, self._section, self._rates = plan, state, section, rates
        self._zero = started - state.seconds
        self._first_tick = state.progress.iterations, time.monotonic()
        settings = plan.settings
        self._epoch_length = state.epoch_length = state.epoch_length or plan.iterations_per_epoch
        epochs = (settings.epoch_end - settings.epoch_start) * self._epoch_length
        has_length = settings.schedule_steps or (
            section and "auto" not in section["params"].values()
        )
        self._in_epochs = not (settings.schedule_minutes or (has_length and settings.max_steps))
        if not state.has_ended(settings):
            state.horizon = settings.schedule_steps or epochs
            if settings.schedule_minutes and state.seconds:  # Until the pace is known.
                at_its_pace = (
                    state.progress.iterations * 60 * settings.schedule_minutes / state.seconds
                )
                state.horizon = max(math.ceil(at_its_pace), state.progress.iterations + 1)
        self._curve = schedule_of(settings, section, rates, state.horizon)

    @property
    def position(self) -> int:
        plan, progress = self._plan, self._state.progress
        if not self._in_epochs:
            return progress.iterations
        epochs = progress.epoch + 1 - plan.settings.epoch_start
        done = epochs * plan.iterations_per_epoch - plan.left_in_epoch(progress)
        return max(done * self._epoch_length // plan.iterations_per_epoch, 0)

    @property
    def remaining(self) -> int:
        """The iterations that are left. With --schedule-minutes, it is an estimate."""
        state, settings = self._state, self._plan.settings
        if state.has_ended(settings):
            return 0
        left = self._plan.remaining(state.progress)
        in_time = state.horizon - state.progress.iterations if settings.schedule_minutes else left
        return min(left, max(in_time, 1))

    @property
    def pace(self) -> float:
        """The seconds an iteration since this start, counting the one that has just run."""
        first, since = self._first_tick
        return (time.monotonic() - since) / (self._state.progress.iterations + 1 - first)

    def rates(self, position: int | None = None) -> dict[str, Json]:
        return self._curve(self.position if position is None else position)

    def tick(self, agree: Callable[[tuple[float, float]], tuple[float, float]]) -> None:
        """Count the time up to the end of an iteration. `agree` gives all ranks one clock."""
        state, settings, now = self._state, self._plan.settings, time.monotonic()
        state.seconds = now - self._zero
        if settings.schedule_minutes:
            iterations, (first, since) = state.progress.iterations, self._first_tick
            state.seconds, pace = agree((state.seconds, (iterations - first) / (now - since)))
            left = max(60 * settings.schedule_minutes - state.seconds, 0)
            state.horizon = iterations + math.ceil(pace * left)
            self._curve = schedule_of(settings, self._section, self._rates, state.horizon)
