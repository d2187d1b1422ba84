"""What a run prints as it starts."""

import logging
import platform

import torch
import torchvision

import mattekd
from mattekd.config.settings import Settings, flag
from mattekd.training.engine import DEEPSPEED_VERSION
from mattekd.training.job import Job
from mattekd.training.schedule import rate_factor

log = logging.getLogger(__name__)


def versions() -> dict[str, str]:
    return {
        "mattekd": mattekd.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "torchvision": torchvision.__version__,
        "deepspeed": DEEPSPEED_VERSION,
    }


def announce(job: Job) -> None:
    """Print the settings that differ from the defaults, the task, the data and the versions."""
    cluster, plan, defaults = job.cluster, job.plan, Settings().as_json()
    given = job.settings.as_json().items()
    changed = [f"  {flag(name)} {value}" for name, value in given if value != defaults[name]]
    log.info("Settings that differ from the defaults:\n%s", "\n".join(changed))
    if about := job.learner.task.describe():
        log.info("%s", about)
    log.info("Samples: %s", ", ".join(f"{name} {len(found)}" for name, found in plan.sets.items()))
    log.info(
        "%d rank(s) on %d node(s), %s; %s; %d iterations an epoch; seed %d",
        *(cluster.world_size, len(cluster.nodes), cluster.device.type, job.config),
        *(plan.iterations_per_epoch, plan.seed),
    )
    log.info("Versions: %s", ", ".join(f"{name} {number}" for name, number in versions().items()))
    _warn_of_zero_rates(job)


def _warn_of_zero_rates(job: Job) -> None:
    settings, progress, horizon = job.settings, job.state.progress, job.state.horizon
    end = progress.iterations + job.plan.remaining(progress)
    idle = end - max(horizon, settings.warmup_steps + 1, progress.iterations)
    if idle > 0 and rate_factor(settings, end - 1, horizon) == 0:
        log.warning(
            "The schedule ends after %d iterations, so the last %d of this run have a learning "
            "rate of 0 and teach nothing. --schedule-steps %d would cover them.",
            *(horizon, idle, end),
        )
