"""Turning a user's DeepSpeed JSON into what the trainer runs, or saying all that is wrong."""

import copy
from importlib.util import find_spec

from mattekd.config.ds_config import EngineConfig, Json, content_of, scheduler_peak
from mattekd.config.sections.engine import EngineSettings
from mattekd.config.settings import Settings
from mattekd.engine.ds_config.engine_options import normalise, take_batch_sizes
from mattekd.engine.ds_config.findings import Findings
from mattekd.engine.ds_config.keys import BATCH_KEYS, PRECISIONS, sift
from mattekd.engine.ds_config.optimizer import read_optimizer
from mattekd.engine.ds_config.scheduler import check_scheduler
from mattekd.engine.parsing import take_monitors
from mattekd.errors import how_to_install
from mattekd.optimizers import OPTIMIZERS

_PACKAGES = {"wandb": "wandb", "comet": "comet_ml"}


def student_config(settings: Settings, world_size: int, on_gpu: bool) -> EngineConfig:
    path = settings.deepspeed_config
    config: Json = content_of(path) if path else {"fp16": {"enabled": "auto"}}
    findings = Findings(path)
    sift(config, findings)
    optimizer, scheduler = config.pop("optimizer", {}), config.pop("scheduler", {})
    zero = config["zero_optimization"]
    with findings.collecting():
        name, options = read_optimizer(optimizer, settings, scheduler_peak(scheduler), findings)
        if zero["stage"] and not OPTIMIZERS[name].works_on_shards:
            why = f"{name} needs whole parameters, and ZeRO stage {zero['stage']} cuts them up."
            if optimizer:  # DeepSpeed runs such a file, and the stage changes only the memory.
                findings.notices.append(f"{why} It runs in stage 0.")
                zero["stage"] = 0
            else:
                findings.problems.append(f"--optimizer {why} Set the stage to 0.")
    with findings.collecting():
        check_scheduler(scheduler, settings, findings)
    with findings.collecting():
        batch_sizes = take_batch_sizes(config, settings, world_size)
    normalise(config, settings, on_gpu, findings)
    # The engine would write two values of its own to them, against a count of samples.
    monitors = take_monitors(config)
    for monitor, package in _PACKAGES.items():
        if monitor in monitors and not find_spec(package):
            findings.problems.append(f'"{monitor}" is on. {how_to_install(package, monitor)}')
    findings.report()
    return EngineConfig(config | batch_sizes, name, options, scheduler, monitors)


def teacher_config(settings: EngineSettings, student: EngineConfig, on_gpu: bool) -> EngineConfig:
    path = settings.teacher_deepspeed_config
    inherited = {key: copy.deepcopy(student.json[key]) for key in PRECISIONS if key in student.json}
    config, findings = content_of(path) if path else inherited, Findings(path)
    for key in ("optimizer", "scheduler", *BATCH_KEYS):
        config.pop(key, None)
    sift(config, findings)
    normalise(config, settings, on_gpu, findings)
    take_monitors(config)
    zero = config["zero_optimization"]
    if zero["stage"] in (1, 2):
        findings.notices.append("ZeRO 1 and 2 shard an optimizer, so the teacher runs in ZeRO 0.")
        zero["stage"] = 0
    zero.pop("offload_optimizer", None)
    findings.report()
    return EngineConfig(config | {key: student.json[key] for key in BATCH_KEYS})
