"""The kinds of run. Each is a `Task` in a file of its own."""

from mattekd.config.settings import Settings
from mattekd.training.tasks.base import StepInfo, Task
from mattekd.training.tasks.codebook import CodebookTask
from mattekd.training.tasks.fusion import FusionTask
from mattekd.training.tasks.matting import MattingTask

__all__ = ["StepInfo", "Task", "task_of"]

_TASKS: tuple[type[Task], ...] = (MattingTask, CodebookTask, FusionTask)


def task_of(settings: Settings) -> type[Task]:
    """Return the first task that has a family of passes which the settings ask for."""
    return next(task for task in _TASKS if any(settings.wants(f.family) for f in task.families))
