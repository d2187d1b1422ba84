"""What a run prints as it starts."""

import logging
import platform
from collections.abc import Iterator, Mapping

import torch
import torchvision

import mattekd
from mattekd.config.arguments import as_typed
from mattekd.config.settings import Settings, flag
from mattekd.engine import DEEPSPEED_VERSION
from mattekd.training.job import Job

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
    cluster, plan = job.cluster, job.plan
    defaults = Settings(crop_shapes="published", learning_rate_refiner=0).as_json()
    changed = [
        f"  {flag(name)} {as_typed(value)}"
        for name, value in job.settings.as_json().items()
        if value not in (None, defaults[name])
    ]
    log.info("Settings that differ from the defaults:\n%s", "\n".join(changed))
    if job.settings.deepspeed_config:
        taken = "\n".join(f"  {line}" for line in _taken_from_json(job))
        log.info("Taken from %s, with the flags:\n%s", job.settings.deepspeed_config, taken)
    if about := job.learner.task.describe():
        log.info("%s", about)
    log.info("Samples: %s", ", ".join(f"{name} {len(found)}" for name, found in plan.sets.items()))
    log.info(
        "%d rank(s) on %d node(s), %s; %s; %d iterations an epoch; seed %d",
        *(cluster.world_size, len(cluster.nodes), cluster.device.type, job.config),
        *(plan.iterations_per_epoch, plan.seed),
    )
    if (teachers := job.learner.teachers).in_deepspeed:
        config = teachers.config
        log.info("Teachers' engines: %s, ZeRO %d", config.precision, config.zero_stage)
    log.info("Versions: %s", ", ".join(f"{name} {number}" for name, number in versions().items()))
    _warn_of_zero_rates(job)


def _taken_from_json(job: Job) -> Iterator[str]:
    def listed(values: Mapping[str, object]) -> str:
        return ", ".join(f"{key} {value}" for key, value in values.items()) or "its defaults"

    config = job.config
    yield str(config)
    yield f"{config.batch_size} clip(s) a rank, {config.accumulation} batch(es) a step"
    yield f"optimizer {config.optimizer}: {listed(config.optimizer_options)}"
    rates = {name: f"{group.rate:g}" for name, group in job.learner.engine.groups.items()}
    yield f"rates: {listed(rates)}"
    if config.scheduler:
        yield f"scheduler {config.scheduler['type']}: {listed(config.scheduler['params'])}"
    if config.monitors:
        yield f"monitors: {', '.join(config.monitors)}"


def _warn_of_zero_rates(job: Job) -> None:
    schedule, horizon = job.schedule, job.state.horizon
    end = schedule.position + schedule.remaining
    if not schedule.remaining or any(group["lr"] for group in schedule.rates(end - 1).values()):
        return
    idle = end - max(horizon, job.settings.warmup_steps + 1, schedule.position)
    if job.config.scheduler:
        log.warning("The JSON's scheduler has a learning rate of 0 at the end of this run.")
    elif idle > 0 and job.settings.schedule_steps:
        log.warning(
            "The schedule ends after %d iterations, so the last %d of this run have a learning "
            "rate of 0 and teach nothing. --schedule-steps %d would cover them.",
            *(horizon, idle, end),
        )
