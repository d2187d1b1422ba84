"""DeepSpeed's learning-rate schedulers, as pure functions of the iteration."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime import lr_schedules

from mattekd.training.engine.runtime import quietly

SCHEDULERS: dict[str, dict[str, inspect.Parameter]] = {
    name: dict(list(inspect.signature(getattr(lr_schedules, name)).parameters.items())[1:])
    for name in lr_schedules.VALID_LR_SCHEDULES
}
"""The parameters of each, after the optimizer."""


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
