"""Running the trainer for as long as --minutes allows."""

import logging
from contextlib import ExitStack
from typing import Any

import torch

import mattekd
from mattekd.autodistill.order import Workspace
from mattekd.autodistill.recipe import as_written, write_recipe
from mattekd.console import ProgressBar, silenced
from mattekd.training.result import TrainingResult

log = logging.getLogger(__name__)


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
        clock = _Clock(workspace, reserve)
        try:
            result = mattekd.train(workspace.recipe, callback=clock, max_steps=None, **own)
        finally:
            clock.close()
        if not clock.has_run_out:
            return result
        write_recipe(workspace.recipe, recipe | {"max_steps": result.step + 1})
    log.info("Validating the last weights.")
    with silenced():  # The trainer would repeat all that it said when it began.
        return mattekd.train(workspace.recipe, **own)


class _Clock:
    """The trainer's callback. It shows the time that is left, and stops the run when none is."""

    def __init__(self, workspace: Workspace, reserve: float) -> None:
        self._workspace, self._reserve = workspace, reserve
        self._bar: ProgressBar | None = None
        self._cleanup = ExitStack()
        self.has_run_out = False

    def __call__(self, step: int, values: dict[str, float]) -> bool:
        self._workspace.note_time()
        left = max(round(self._workspace.seconds_left - self._reserve), 0)
        if self._bar is None:
            self._bar = ProgressBar(0, max(left, 1), disable=False)
            self._bar.bar_format = "Training {l_bar}{bar}|{postfix}"
        self._bar.set_postfix_str(
            f"step {step}, {self._bar.format_interval(left)} left", refresh=False
        )
        self._bar.update((self._bar.total or 0) - left - self._bar.n)
        # The first validation comes before any step, and leaves nothing to carry on from.
        self.has_run_out = not left and step > 0
        if self.has_run_out:  # The trainer would speak of a callback, and of carrying on.
            self._cleanup.enter_context(silenced())
        return self.has_run_out

    def close(self) -> None:
        self._cleanup.close()
        if self._bar is not None:
            self._bar.close()
