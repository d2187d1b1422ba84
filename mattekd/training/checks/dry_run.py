"""--dry-run: will the job fit, and how long will it take?"""

import logging
import time
from statistics import fmean

import torch

from mattekd.dataset.loader import Batch, to_device
from mattekd.dataset.sampling import Crop
from mattekd.memory import peak_memory
from mattekd.training.bad_teachers import BadTeachers
from mattekd.training.job import Job
from mattekd.training.learner import StepResult
from mattekd.training.passes import Pass

log = logging.getLogger(__name__)


def dry_run(job: Job) -> None:
    """Take each pass at its largest crop for memory, and at a middling one for time."""
    seconds = 0.0
    for slot in job.plan.slots:
        for current in slot:
            sides = Crop.sides(job.plan.sets[current.name].size, job.plan.few_crops)
            _time_a_whole_step(job, current, _load(job, current, max(sides)))
            memory = max(job.cluster.gather(peak_memory(job.cluster.device)))
            middling = sides[len(sides) // 2]
            batches = _load(job, current, middling)
            whole_step(job, current, batches)  # The first at a shape also chooses its kernels.
            typical = _time_a_whole_step(job, current, batches) * (fmean(sides) / middling) ** 2
            seconds += typical / len(slot)
            log.info(
                "%s pass: peak memory %.0f MiB after its largest crop, %d×%d; %.2f s a step",
                *(current.name, memory, max(sides), max(sides), typical),
            )
    iterations = job.plan.iterations_per_epoch
    log.info(
        "An epoch of %d iterations will take about %.3g hours, if the loaders keep up.",
        *(iterations, iterations * seconds / 3600),
    )


def _load(job: Job, current: Pass, side: int) -> list[Batch]:
    job.cluster.watchdog.note(f"loading data for the {current.name} pass of the dry run")
    requests = job.plan.requests(job.state.progress, current)
    square = (r._replace(crop=Crop(side, side), frames=None, window=None) for r in requests)
    return list(job.loader.load(square))


def _time_a_whole_step(job: Job, current: Pass, batches: list[Batch]) -> float:
    seconds, result = whole_step(job, current, batches)
    BadTeachers(job).report(current, result)
    if result.skipped:
        log.warning(
            "The %s pass had a non-finite loss or gradient. Its step was skipped, so its "
            "figures leave out the optimizer.",
            current.name,
        )
    return seconds


def whole_step(job: Job, current: Pass, batches: list[Batch]) -> tuple[float, StepResult]:
    """Step until fp16's loss scale fits. Return the slowest rank's seconds, and the last step."""
    cluster = job.cluster
    while True:
        cluster.watchdog.note(f"trying the {current.name} pass in {job.config}")
        curable = job.learner.engine.loss_scale.can_fall
        cluster.any(False)
        start = time.perf_counter()
        result = job.learner.step(current, (to_device(batch, cluster.device) for batch in batches))
        if cluster.on_gpu:
            torch.cuda.synchronize()
        if not (result.skipped and curable):
            return max(cluster.gather(time.perf_counter() - start)), result
