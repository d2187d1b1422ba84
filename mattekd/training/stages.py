"""Running one stage, or several that hand their weights on."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.console import notices_last, silenced
from mattekd.training.checkpoints.origins import Origins
from mattekd.training.checkpoints.record import check_finished
from mattekd.training.checkpoints.resume import (
    Resumed,
    find_result,
    find_resumed,
    in_subfolder,
    name_run,
)
from mattekd.training.checkpoints.run_folder import STOP_FILE, RunFolder, check_folders
from mattekd.training.checks.dry_run import dry_run
from mattekd.training.checks.later_stages import check_later_stages, try_stages
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.inputs import read_inputs
from mattekd.training.job import Job, build_job
from mattekd.training.reporting.announcement import announce
from mattekd.training.reporting.summary import summarise, untrained
from mattekd.training.result import Callback, TrainingResult
from mattekd.training.setup.labelling import LabellingStoppedError
from mattekd.training.setup.networks import split_weights
from mattekd.training.tasks import task_of
from mattekd.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_stages(
    stages: Mapping[str | None, Settings], cluster: Cluster, stopper: Stopper, report: Callback
) -> TrainingResult:
    """Run the stages in order, each in a subfolder of its name, until one is stopped."""
    run_name = name_run(next(iter(stages.values())), cluster)
    stages = {stage: _placed(settings, run_name, stage) for stage, settings in stages.items()}
    with cluster.together("checking --checkpoint-dir"):
        for settings in stages.values() if cluster.leads_node else ():
            check_folders(settings, writes_logs=cluster.rank == 0)
    if all(settings.dry_run for settings in stages.values()):
        try_stages(stages, cluster, partial(_dry_run_stage, cluster, stopper))
        return untrained(list(stages.values())[-1])
    check_later_stages(stages, cluster)
    handed_on, earlier = None, dict[str, Path]()
    for stage, settings in stages.items():
        if stage is not None:
            log.info("Stage %s", stage)
        if handed_on is not None:
            settings = replace(settings, checkpoint=handed_on, backbone_weights=None)
        task = task_of(settings)
        if task.is_done(settings, cluster):
            made = find_result(settings, cluster)
            result = _finished(settings, made, cluster) if made else untrained(settings)
        elif not (result := _run_stage(settings, earlier, cluster, stopper, report)).finished:
            break
        if task.trains_network and not settings.dry_run:
            handed_on = settings.checkpoint_dir
        # A stage that trains beside a frozen network hands nothing on.
        if stage is not None and (task.trains_network or not task.has_network):
            earlier[stage] = settings.checkpoint_dir
    return result


def _placed(settings: Settings, *subfolders: str | None) -> Settings:
    for subfolder in filter(None, subfolders):
        settings = in_subfolder(settings, subfolder)
    return settings


def _dry_run_stage(
    cluster: Cluster, stopper: Stopper, stage: str | None, settings: Settings
) -> dict[str, Tensor]:
    if stage is not None:
        log.info("Stage %s", stage)
    adapters: dict[str, Tensor] = {}

    def keep_adapters(job: Job) -> None:
        adapters.update(split_weights(job.learner.engine.weights())[1])

    _run_stage(settings, {}, cluster, stopper, lambda step, values: None, keep_adapters)
    return adapters


def _run_stage(
    settings: Settings,
    earlier: Mapping[str, Path],
    cluster: Cluster,
    stopper: Stopper,
    report: Callback,
    tried: Callable[[Job], None] = lambda job: None,
) -> TrainingResult:
    """`tried` is given the job of a dry run."""
    with ExitStack() as cleanup:
        with notices_last():
            origins = Origins(earlier, cluster)
            resumed = origins.unless_outdated(find_resumed(settings, cluster))
            if resumed is not None and resumed.is_result:
                return _finished(settings, resumed, cluster)
            stop_file = settings.checkpoint_dir / STOP_FILE
            interrupted = partial(stopper.agree, stop_file)
            try:
                job = build_job(
                    settings, cluster, resumed, cleanup, None if settings.dry_run else interrupted
                )
            except LabellingStoppedError:
                stop_file.unlink(missing_ok=True)
                log.info("Stopped while labelling: %s. The labels so far are kept.", stopper.reason)
                return replace(untrained(settings), stop_reason=stopper.reason)
            job.state.layout |= origins.checksums()
            folder = None if settings.dry_run else RunFolder(settings, cluster, resumed, cleanup)
            announce(job)
        if folder is None:
            dry_run(job)
            tried(job)
            return untrained(settings)
        finished = Trainer(job, folder, stopper, cleanup, report).run()
        result = summarise(job.settings, job.state, None if finished else stopper.reason)
        return cluster.broadcast(result)


def _finished(settings: Settings, made: Resumed, cluster: Cluster) -> TrainingResult:
    """Pass over a run whose result is there, if that is what the settings ask for."""
    with silenced():
        inputs = read_inputs(settings, cluster, made)
    check_finished(made.state, inputs.state, inputs.settings, made.folder)
    log.info("%s is from a finished run.", made.folder)
    return cluster.broadcast(summarise(settings, made.state, None))
