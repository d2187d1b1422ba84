"""Running the trainer for as long as --minutes allows."""

import math
from contextlib import suppress
from typing import Any

import torch

import mattekd
from mattekd.console import ProgressBar
from mattekd.errors import MattekdError
from mattekd.storage.runs import newest_weights
from mattekd.training.result import TrainingResult
from mattekd.workflows.footage.recipe import as_written, training_device, write_recipe
from mattekd.workflows.footage.workspace import Workspace

_KEPT_EPOCHS = 2


def train_in_time(workspace: Workspace, reserve: float) -> TrainingResult:
    """Train until only `reserve` seconds are left, and write the steps taken into the recipe."""
    seconds, trained = max(workspace.seconds_left - reserve, 1e-3), 0.0
    with suppress(MattekdError, FileNotFoundError):  # The trainer reports a damaged checkpoint.
        trained = newest_weights(workspace.checkpoints).state.get("seconds", 0)
    own: dict[str, Any] = {
        "checkpoint_dir": workspace.checkpoints,
        "log_dir": workspace.folder / "log",
        "resume": "auto",
        "accept_changes": True,  # The workspace has checked them, in this command's words.
        "schedule_minutes": (trained + seconds) / 60,
        "max_steps": None,
        "keep_epochs": _KEPT_EPOCHS,
        "disable_progress_bar": True,
    }
    if training_device().type == "cpu":
        own["num_workers"] = torch.get_num_threads() // 4  # They would take the network's cores.
    bars: list[ProgressBar] = []

    def show(step: int, _values: object) -> None:
        workspace.note_time()
        left = max(workspace.seconds_left - reserve, 0)
        if not bars:  # Only now, below the trainer's first messages.
            bars.append(ProgressBar(0, max(math.ceil(left), 1), disable=False))
            bars[0].bar_format = "Training {l_bar}{bar}|{postfix}"
        bar = bars[0]
        bar.set_postfix_str(f"step {step}, {bar.format_interval(left)} left", refresh=False)
        bar.update((bar.total or 0) - math.ceil(left) - bar.n)

    try:
        result = mattekd.train(workspace.recipe, callback=show, **own)
    finally:
        for bar in bars:
            bar.close()
    if result.finished:
        taken = {"max_steps": result.step, "schedule_steps": result.step}
        write_recipe(workspace.recipe, as_written(workspace.recipe) | taken)
    return result
