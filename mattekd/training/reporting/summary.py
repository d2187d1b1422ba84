"""The result that a stage hands to the program that started it."""

from mattekd.config.settings import Settings
from mattekd.training.checkpoints.state import WATCHED_SCORES, RunState
from mattekd.training.result import TrainingResult
from mattekd.training.tasks import task_of


def untrained(settings: Settings) -> TrainingResult:
    """Return the result of a dry run, or of a stage that had nothing left to do."""
    return TrainingResult(checkpoint_dir=settings.checkpoint_dir, log_dir=settings.log_dir)


def summarise(settings: Settings, state: RunState, stop_reason: str | None) -> TrainingResult:
    task, folder = task_of(settings), settings.checkpoint_dir
    weights = task.result_file(settings, state.last_epoch)
    best = {WATCHED_SCORES[name][0]: folder / f"best-{name}.pth" for name in state.best}
    return TrainingResult(
        checkpoint_dir=folder,
        log_dir=settings.log_dir,
        step=state.progress.step,
        stop_reason=stop_reason,
        scores=state.scores,
        best_scores={WATCHED_SCORES[name][0]: score for name, score in state.best.items()},
        weights=weights if task.trains_network and weights.exists() else None,
        best_weights={tag: path for tag, path in best.items() if path.exists()},
    )
