"""Running the trainer for as long as --minutes allows."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch

import mattekd
from mattekd.autodistill.order import Workspace
from mattekd.autodistill.recipe import as_written, write_recipe
from mattekd.console import ProgressBar, silenced
from mattekd.training.reporting import announcement
from mattekd.training.result import TrainingResult

log = logging.getLogger(__name__)

_PAUSES = (0.02, 0.4, 0.8)
"""The shares of the time at which a falling learning rate is fitted to the steps that are left."""


class _Reading(NamedTuple):
    step: int
    seconds_left: float


def train_in_time(workspace: Workspace, reserve: float) -> TrainingResult:
    """Train until only `reserve` seconds are left, and write the steps taken into the recipe."""
    own: dict[str, Any] = {
        "checkpoint_dir": workspace.checkpoints,
        "log_dir": workspace.folder / "log",
        "resume": "auto",
        "disable_progress_bar": True,
    }
    if not torch.cuda.is_available():
        own["num_workers"] = torch.get_num_threads() // 4  # They would take the network's cores.
    recipe = as_written(workspace.recipe)
    if workspace.seconds_left > reserve or "max_steps" not in recipe:
        falls = recipe.get("lr_schedule", "constant") != "constant"
        with closing(_Clock(workspace, reserve, _PAUSES if falls else ())) as clock:
            while True:
                result = mattekd.train(workspace.recipe, callback=clock, max_steps=None, **own)
                if not clock.has_stopped_it:
                    return result
                if clock.has_run_out:
                    break
                recipe["schedule_steps"] = clock.last_step_in_time()
                write_recipe(workspace.recipe, recipe)
        write_recipe(workspace.recipe, recipe | {"max_steps": result.step + 1})
    log.info("Validating the last weights.")
    with silenced():  # The trainer would repeat all that it said when it began.
        return mattekd.train(workspace.recipe, **own)


class _Clock:
    """The trainer's callback. It shows the time that is left, and stops the run when none is."""

    def __init__(self, workspace: Workspace, reserve: float, pauses: Sequence[float]) -> None:
        """It also stops the run at each of `pauses`, which are shares of the time."""
        self._workspace, self._reserve, self._pauses = workspace, reserve, list(pauses)
        self._bar: ProgressBar | None = None
        self._silence = ExitStack()
        self._first = self._last = _Reading(0, 0)
        self.has_run_out = self.has_stopped_it = False
        announcement.log.addFilter(_holds_with_a_clock)

    def __call__(self, step: int, values: dict[str, float]) -> bool:
        self._workspace.note_time()
        left = max(self._workspace.seconds_left - self._reserve, 0)
        self._last = _Reading(step, left)
        if self._bar is None:
            self._first, self._bar = self._last, ProgressBar(0, max(round(left), 1), disable=False)
            self._bar.bar_format = "Training {l_bar}{bar}|{postfix}"
        self._bar.set_postfix_str(
            f"step {step}, {self._bar.format_interval(left)} left", refresh=False
        )
        self._bar.update((self._bar.total or 0) - round(left) - self._bar.n)
        # The first validation comes before any step, and leaves nothing to carry on from.
        self.has_run_out = not left and step > 0
        ahead = [share for share in self._pauses if left > (1 - share) * self._first.seconds_left]
        pauses = ahead != self._pauses and step > self._first.step
        if pauses:
            self._pauses = ahead
        self._silence.close()
        self.has_stopped_it = self.has_run_out or pauses
        if self.has_stopped_it:  # The trainer would speak of a callback, and of carrying on.
            self._silence.enter_context(silenced())
        return self.has_stopped_it

    def last_step_in_time(self) -> int:
        """Return the step that the run will reach, at its pace so far."""
        first, last = self._first, self._last
        pace = (last.step - first.step) / (first.seconds_left - last.seconds_left)
        return last.step + math.ceil(pace * last.seconds_left)

    def close(self) -> None:
        announcement.log.removeFilter(_holds_with_a_clock)
        self._silence.close()
        if self._bar is not None:
            self._bar.close()


def _holds_with_a_clock(notice: logging.LogRecord) -> bool:
    """The trainer expects to run all its epochs, and would warn of a schedule that ends sooner."""
    return not hasattr(notice, "assumes_no_clock")
