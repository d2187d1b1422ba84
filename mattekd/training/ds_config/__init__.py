"""Turning a user's DeepSpeed JSON into what the trainer runs, or saying all that is wrong."""

import copy
from importlib.util import find_spec

from mattekd.config.ds_config import EngineConfig, Json, read_json, scheduler_peak, value_at
from mattekd.config.sections.engine import EngineSettings
from mattekd.config.settings import Settings
from mattekd.errors import how_to_install
from mattekd.training.ds_config.engine_options import (
    BATCH_KEYS,
    PRECISIONS,
    normalise,
    take_batch_sizes,
)
from mattekd.training.ds_config.findings import Findings
from mattekd.training.ds_config.optimizer import check_optimizer, read_optimizer
from mattekd.training.ds_config.scheduler import read_scheduler
from mattekd.training.engine.schema import take_monitors

_PACKAGES = {"wandb": "wandb", "comet": "comet_ml"}


def student_config(settings: Settings, world_size: int, on_gpu: bool) -> EngineConfig:
    path = settings.deepspeed_config
    config, findings = read_json(path) if path else {"fp16": {"enabled": "auto"}}, Findings(path)
    optimizer, scheduler = (_take_section(config, k, findings) for k in ("optimizer", "scheduler"))
    with findings.collecting():
        batch_sizes = take_batch_sizes(config, settings, world_size)
    normalise(config, settings, on_gpu, findings)
    # The engine would write two values of its own to them, against a count of samples.
    monitors = take_monitors(config)
    for monitor, package in _PACKAGES.items():
        if monitor in monitors and not find_spec(package):
            findings.problems.append(f'"{monitor}" is on. {how_to_install(package, monitor)}')
    with findings.collecting():
        has_peak = scheduler_peak(scheduler) is not None
        name, options = read_optimizer(optimizer, settings, has_peak, findings)
        check_optimizer(name, options, value_at(config, "zero_optimization.stage"), findings)
    with findings.collecting():
        scheduler = read_scheduler(scheduler, settings, findings)
    findings.report()
    return EngineConfig(config | batch_sizes, name, options, scheduler, monitors)


def teacher_config(settings: EngineSettings, student: EngineConfig, on_gpu: bool) -> EngineConfig:
    path = settings.teacher_deepspeed_config
    inherited = {key: copy.deepcopy(student.json[key]) for key in PRECISIONS if key in student.json}
    config, findings = read_json(path) if path else inherited, Findings(path)
    for key in ("optimizer", "scheduler", *BATCH_KEYS):
        config.pop(key, None)
    normalise(config, settings, on_gpu, findings)
    take_monitors(config)
    if value_at(config, "zero_optimization.stage") in (1, 2):
        findings.notices.append("ZeRO 1 and 2 shard an optimizer, so the teacher runs in ZeRO 0.")
        config["zero_optimization"]["stage"] = 0
    config["zero_optimization"].pop("offload_optimizer", None)
    findings.report()
    return EngineConfig(config | {key: student.json[key] for key in BATCH_KEYS})


def _take_section(config: Json, key: str, findings: Findings) -> Json:
    if isinstance(section := config.pop(key, {}), dict):
        return section
    findings.problems.append(f'"{key}" must be an object in braces, not {section!r:.80}.')
    return {}
