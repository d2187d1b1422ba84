"""The curves of --lr-schedule and of DeepSpeed's schedulers, as functions of the iteration."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from deepspeed.runtime import lr_schedules

from mattekd.config.ds_config import PEAK_KEYS, Json, scheduler_peak
from mattekd.config.sections.optimisation import OptimisationSettings
from mattekd.engine.runtime import quietly

Rates = Callable[[int], dict[str, Json]]
"""Returns each group's `lr`, and perhaps its `betas`, in an iteration counted from 0."""

SCHEDULERS: dict[str, dict[str, inspect.Parameter]] = {
    name: dict(list(inspect.signature(getattr(lr_schedules, name)).parameters.items())[1:])
    for name in lr_schedules.VALID_LR_SCHEDULES
}
"""The parameters of each, after the optimizer."""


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


class _Groups(torch.optim.Optimizer):
    """All that a scheduler sees of an optimizer."""

    def __init__(self, rates: Mapping[str, float]) -> None:
        self.defaults = {"betas": None}
        self.param_groups = [{"lr": rate} for rate in rates.values()]


class Scheduler:
    """Steps once after each iteration, where an engine's would step after each pass."""

    def __init__(self, name: str, arguments: Mapping[str, Any], rates: Mapping[str, float]) -> None:
        self._names, self._groups = list(rates), _Groups(rates)
        with quietly():
            self._scheduler = getattr(lr_schedules, name)(self._groups, **arguments)
        self._first, self._offset = self._read(), self._scheduler.last_batch_iteration

    def at(self, iteration: int) -> dict[str, dict[str, Any]]:
        if iteration == 0:
            return self._first
        self._scheduler.step(self._offset + iteration)
        return self._read()

    def _read(self) -> dict[str, dict[str, Any]]:
        return dict(zip(self._names, map(dict, self._groups.param_groups), strict=True))
