"""The lines that a running job prints: its losses, its time left, and its gap to the teacher."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import NamedTuple

from mattekd.training.job import Job

log = logging.getLogger(__name__)

TEACHERS_SCORE = "valid_teacher_pha_mad"
_LAGGING_LAYERS = 3


class Workload(NamedTuple):
    """What is left of a stage."""

    iterations: int
    pixels: float
    """Those that the network sees in an iteration. Its time is taken to follow them."""
    most_seconds: float

    @classmethod
    def of(cls, job: Job) -> "Workload":
        plan = job.plan
        pixels = sum(
            p.batch_size
            * p.frames
            * (plan.sets[p.name].size * p.call.downsample_ratio) ** 2
            / len(slot)
            for slot in plan.slots
            for p in slot
        )
        seconds = 60 * (job.settings.schedule_minutes or math.inf) - job.state.seconds
        return cls(job.schedule.remaining, pixels * plan.accumulation, max(seconds, 0))

    def seconds(self, per_pixel: float) -> float:
        return min(self.iterations * self.pixels * per_pixel, self.most_seconds)


class Status:
    """`later` are the stages that follow this one."""

    def __init__(self, job: Job, later: Sequence[Workload]) -> None:
        self._job, self._later = job, later
        self._similarities = defaultdict[str, list[float]](list)

    def losses(self, scalars: Mapping[str, float], pace: float) -> str:
        """Print the first pass's losses, and return them. `pace` is the seconds an iteration."""
        job, first = self._job, self._job.plan.slots[0][0]
        for tag, value in scalars.items():
            if (pair := tag.removeprefix(f"similarity_{first.name}/")) != tag:
                self._similarities[pair].append(value)
        losses = f"loss {(loss := scalars[f'loss/{first.name}']):.4g}"
        if (distill := scalars.get(first.tag("distill"))) is not None:
            distill *= job.settings.distill_weight
            losses += f" (task {loss - distill:.4g} + distill {distill:.4g})"
        own, progress = Workload.of(job), job.state.progress
        stages = own._replace(iterations=own.iterations - 1), *self._later
        seconds = sum(stage.seconds(pace / own.pixels) for stage in stages)
        speed, left = scalars["frames_per_second"], timedelta(seconds=round(seconds))
        where = f"Epoch {progress.epoch}, step {progress.step}"
        log.info("%s: %s, %.1f frames/s, %s left", where, losses, speed, left)
        return losses

    def scores(self, scores: Mapping[str, float], teachers: float | None) -> None:
        """Print a validation. `teachers` is the teacher's MAD on the same samples."""
        said = ", ".join(f"{tag} {value:.4g}" for tag, value in scores.items())
        log.info("Step %d: %s", self._job.state.progress.step, said)
        if teachers is not None:
            gap = scores["valid_pha_mad"] - teachers
            log.info("  The gap to the teacher's MAD of %.4g is %+.4g.", teachers, gap)
        means = sorted((fmean(values), pair) for pair, values in self._similarities.items())
        if lagging := ", ".join(f"{pair} {mean:.2f}" for mean, pair in means[:_LAGGING_LAYERS]):
            log.info("  The layers that lag most, by similarity to the teacher's: %s.", lagging)
        self._similarities.clear()
