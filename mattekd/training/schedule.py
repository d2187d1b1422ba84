"""Learning-rate schedules: those of --lr-schedule, and those of the DeepSpeed JSON."""

import math
from collections.abc import Callable, Mapping

from mattekd.config.ds_config import PEAK_KEYS, Json, scheduler_peak
from mattekd.config.sections.optimisation import OptimisationSettings
from mattekd.training.engine.schedulers import Scheduler

Schedule = Callable[[int], dict[str, Json]]
"""Returns each group's `lr`, and perhaps its `betas`, in an iteration counted from 0."""


def schedule_of(
    settings: OptimisationSettings, section: Json, rates: Mapping[str, float], horizon: int
) -> Schedule:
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
