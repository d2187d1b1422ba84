"""The kinds of run. Each is a `Task` in a file of its own."""

from collections.abc import Mapping
from typing import Any

from mattekd.config.settings import Settings, as_stored_today
from mattekd.training.tasks.base import StepInfo, Task
from mattekd.training.tasks.codebook import CodebookTask
from mattekd.training.tasks.fusion import FusionTask
from mattekd.training.tasks.matting import MattingTask

__all__ = ["StepInfo", "Task", "task_of", "task_that_saved"]

_TASKS: tuple[type[Task], ...] = (MattingTask, CodebookTask, FusionTask)


def task_of(settings: Settings) -> type[Task]:
    """Return the first task that has a family of passes which the settings ask for."""
    return next(task for task in _TASKS if any(settings.wants(f.family) for f in task.families))


def task_that_saved(stored: Mapping[str, Any]) -> type[Task]:
    """Return the task of the run whose settings a checkpoint holds."""
    passes = as_stored_today("passes", stored.get("passes")) or ()
    return next((t for t in _TASKS if any(f.family in passes for f in t.families)), _TASKS[0])
