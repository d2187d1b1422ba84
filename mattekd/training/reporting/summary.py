"""The result that a stage hands to the program that started it."""

import json
import math
from contextlib import suppress
from pathlib import Path

from mattekd.config.settings import Settings
from mattekd.training.checkpoints.state import WATCHED_SCORES
from mattekd.training.job import Job
from mattekd.training.result import TrainingResult


def untrained(settings: Settings) -> TrainingResult:
    """Return the result of a dry run, or of a stage that had nothing left to do."""
    return TrainingResult(checkpoint_dir=settings.checkpoint_dir, log_dir=settings.log_dir)


def summarise(job: Job, stop_reason: str | None, scores: dict[str, float]) -> TrainingResult:
    """Return rank 0's result, on every rank."""
    settings, progress, best = job.settings, job.state.progress, job.state.best
    folder = settings.checkpoint_dir
    if best and not scores and job.cluster.rank == 0:  # It was validated before it was resumed.
        scores = _logged_scores(settings.log_dir / "metrics.jsonl", progress.step)
    epoch_begun = job.plan.slots[0][0].name in progress.positions
    weights = folder / f"epoch-{progress.epoch if epoch_begun else progress.epoch - 1}.pth"
    best_weights = {WATCHED_SCORES[name][0]: folder / f"best-{name}.pth" for name in best}
    result = TrainingResult(
        checkpoint_dir=folder,
        log_dir=settings.log_dir,
        step=progress.step,
        stop_reason=stop_reason,
        scores=scores,
        best_scores={WATCHED_SCORES[name][0]: score for name, score in best.items()},
        weights=weights if job.learner.task.trains_network and weights.exists() else None,
        best_weights={tag: path for tag, path in best_weights.items() if path.exists()},
    )
    return job.cluster.broadcast(result)


def _logged_scores(metrics: Path, last_step: int) -> dict[str, float]:
    scores = {}
    with metrics.open() as lines:
        for line in lines:
            with suppress(json.JSONDecodeError):  # A run that was killed may leave half a line.
                row = json.loads(line)
                if row.pop("step") <= last_step and all(tag.startswith("valid_") for tag in row):
                    scores = {tag: math.nan if v is None else v for tag, v in row.items()}
    return scores
