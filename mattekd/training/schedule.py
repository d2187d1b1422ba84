"""The schedule: where a run stands on it, and the rates of --lr-schedule or the JSON there."""

import math
import time
from collections.abc import Callable, Mapping

from mattekd.config.ds_config import PEAK_KEYS, Json, scheduler_peak
from mattekd.config.sections.optimisation import OptimisationSettings
from mattekd.training.checkpoints.state import RunState
from mattekd.training.engine.schedulers import Scheduler
from mattekd.training.plan import Plan

Rates = Callable[[int], dict[str, Json]]
"""Returns each group's `lr`, and perhaps its `betas`, in an iteration counted from 0."""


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


def schedule_of(
    settings: OptimisationSettings, section: Json, rates: Mapping[str, float], horizon: int
) -> Rates:
    """Return the schedule of the JSON's "scheduler" section or, without one, of the flags."""
    if section:
        arguments = _arguments(settings, section, list(rates.values()), horizon)
        return Scheduler(section["type"], arguments, rates).at
    return lambda iteration: {
        name: {"lr": rate_factor(settings, iteration, horizon) * rate}
        for name, rate in rates.items()
    }


def _arguments(
    settings: OptimisationSettings, section: Json, rates: list[float], horizon: int
) -> Json:
    """Fill in each "auto", and scale the curve to each group's own rate."""
    given = section["params"]
    arguments = {key: value for key, value in given.items() if value != "auto"}
    rise = arguments.get("cycle_first_step_size", settings.warmup_steps or max(horizon // 2, 1))
    automatic = {
        "warmup_num_steps": max(settings.warmup_steps, 1),
        "total_num_steps": horizon,
        "cycle_min_lr": 0.0,
        "cycle_first_step_size": rise,
        "cycle_second_step_size": max(horizon - rise, 0),
    }
    arguments = {key: value for key, value in automatic.items() if key in given} | arguments
    if section["type"] in PEAK_KEYS:
        arguments[PEAK_KEYS[section["type"]]] = rates
    if peak := scheduler_peak(section):
        for key in arguments.keys() & {"warmup_min_lr", "cycle_min_lr"}:
            arguments[key] = [arguments[key] * (rate / peak) for rate in rates]
    return arguments


def rate_factor(settings: OptimisationSettings, iteration: int, horizon: int) -> float:
    """Return the factor for an iteration counted from 0. Past the horizon it stays as it ended."""
    warmup = settings.warmup_steps
    if iteration < warmup:
        return (iteration + 1) / warmup
    done = min((iteration - warmup) / max(horizon - warmup, 1), 1)
    match settings.lr_schedule:
        case "step":
            interval = settings.lr_step_interval or math.ceil(horizon / 3)
            return settings.lr_step_factor ** (min(iteration, horizon - 1) // interval)
        case "polynomial":
            return (1 - done) ** settings.lr_power
        case "cosine":
            return (1 + math.cos(math.pi * done)) / 2
    return 1.0


def hard_share(settings: OptimisationSettings, done: float) -> float:
    """Return the share of pixels that count: all until a fifth is done, and fewest from half."""
    return 1 + (settings.hard_pixel_share - 1) * min(max((done - 0.2) / 0.3, 0), 1)
