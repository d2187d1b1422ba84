"""--dry-run: will the job fit, and how long will it take?"""

import logging
import time
from statistics import fmean

import torch

from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop
from mattekd.memory import peak_memory
from mattekd.training.job import Job
from mattekd.training.passes import Pass

log = logging.getLogger(__name__)


def dry_run(job: Job) -> None:
    """Take each pass once at its largest crop for memory, and once at a middling one for time."""
    seconds = 0.0
    for slot in job.plan.slots:
        for current in slot:
            sides = Crop.sides(job.plan.sets[current.name].size)
            _timed_step(job, current, max(sides))
            memory = max(job.cluster.gather(peak_memory(job.cluster.device)))
            # Only now, since a pass's first step also pays for warming up.
            middling = sides[len(sides) // 2]
            typical = _timed_step(job, current, middling) * (fmean(sides) / middling) ** 2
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


def _timed_step(job: Job, current: Pass, side: int) -> float:
    cluster = job.cluster
    cluster.watchdog.note(f"running the {current.name} pass of the dry run")
    requests = job.plan.requests(job.state.progress, current)
    batches = list(
        job.loader.load(
            r._replace(crop=Crop(side, side), frames=None, window=None) for r in requests
        )
    )
    cluster.any(False)
    start = time.perf_counter()
    job.learner.step(current, (to_device(batch, cluster.device) for batch in batches))
    if cluster.on_gpu:
        torch.cuda.synchronize()
    return max(cluster.gather(time.perf_counter() - start))
