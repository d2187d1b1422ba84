"""Running one stage, or several that hand their weights on."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.console import notices_last, silenced
from mattekd.training.checkpoints.origins import is_outdated, origins_in
from mattekd.training.checkpoints.record import check_finished
from mattekd.training.checkpoints.resume import Resumed, find_result, find_resumed, name_run
from mattekd.training.checkpoints.run_folder import STOP_FILE, RunFolder, check_folders
from mattekd.training.checkpoints.state import WATCHED_SCORES, RunState
from mattekd.training.checks.dry_run import dry_run
from mattekd.training.checks.later_stages import check_later_stages, try_stages
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.inputs import read_inputs
from mattekd.training.job import build_job
from mattekd.training.reporting.announcement import announce
from mattekd.training.reporting.status import Workload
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
        try_stages(stages, cluster, _dry_run)
        return _result(list(stages.values())[-1], None)
    later = check_later_stages(stages, cluster)
    handed_on, earlier = None, dict[str, Path]()
    for stage, settings in stages.items():
        later.pop(settings.checkpoint_dir, None)
        if stage is not None:
            log.info("Stage %s", stage)
        if handed_on is not None:
            settings = replace(settings, checkpoint=handed_on, backbone_weights=None)
        task = task_of(settings)
        if task.is_done(settings, cluster):
            made = find_result(settings, cluster)
            result = _pass_over(settings, made, cluster) if made else _result(settings, None)
        elif settings.dry_run:
            _dry_run(settings, cluster)
            result = _result(settings, None)
        elif not (result := _train(settings, earlier, later, cluster, stopper, report)).finished:
            break
        if task.trains_network and not settings.dry_run:
            handed_on = settings.checkpoint_dir
        # A stage that trains beside a frozen network hands nothing on.
        if stage is not None and (task.trains_network or not task.has_network):
            earlier[stage] = settings.checkpoint_dir
    return result


def _placed(settings: Settings, *subfolders: str | None) -> Settings:
    inside = Path(*filter(None, subfolders))
    log_dir, checkpoint_dir = settings.log_dir / inside, settings.checkpoint_dir / inside
    return replace(settings, log_dir=log_dir, checkpoint_dir=checkpoint_dir, run_name=None)


def _dry_run(settings: Settings, cluster: Cluster) -> dict[str, Tensor]:
    """Return the adapters that the stage would hand on."""
    with ExitStack() as cleanup:
        with notices_last():
            resumed = find_resumed(settings, cluster)
            if resumed and resumed.is_result:
                _pass_over(settings, resumed, cluster)
                return {}
            job = build_job(settings, cluster, resumed, cleanup)
            announce(job)
        dry_run(job)
        return split_weights(job.learner.engine.weights())[1]


def _train(
    settings: Settings,
    earlier: Mapping[str, Path],
    later: Mapping[Path, Workload],
    cluster: Cluster,
    stopper: Stopper,
    report: Callback,
) -> TrainingResult:
    with cluster.together("reading what the run starts from"):
        origins = origins_in(earlier) if cluster.rank == 0 else {}
    origins, stop_file = cluster.broadcast(origins), settings.checkpoint_dir / STOP_FILE
    with ExitStack() as cleanup:
        with notices_last():
            resumed = find_resumed(settings, cluster)
            if resumed and is_outdated(resumed, origins):
                resumed = None
            if resumed and resumed.is_result:
                return _pass_over(settings, resumed, cluster)
            try:
                job = build_job(
                    settings, cluster, resumed, cleanup, partial(stopper.agree, stop_file)
                )
            except LabellingStoppedError:
                stop_file.unlink(missing_ok=True)
                log.info("Stopped while labelling: %s. The labels so far are kept.", stopper.reason)
                return _result(settings, None, stopper.reason)
            job.state.layout |= {name: origin.checksum for name, origin in origins.items()}
            folder = RunFolder(settings, cluster, resumed, cleanup)
            announce(job)
        Trainer(job, folder, stopper, cleanup, report, list(later.values())).run()
        return cluster.broadcast(_result(settings, job.state, stopper.reason))


def _pass_over(settings: Settings, made: Resumed, cluster: Cluster) -> TrainingResult:
    """Take the result of a finished run, if that is what the settings ask for."""
    with silenced():
        inputs = read_inputs(settings, cluster, made)
    check_finished(made.state, inputs.state, inputs.settings, made.folder)
    log.info("%s is from a finished run.", made.folder)
    return cluster.broadcast(_result(settings, made.state))


def _result(
    settings: Settings, state: RunState | None, stop_reason: str | None = None
) -> TrainingResult:
    folder = settings.checkpoint_dir
    result = TrainingResult(
        checkpoint_dir=folder, log_dir=settings.log_dir, stop_reason=stop_reason
    )
    if state is None:  # Nothing was trained.
        return result
    weights = folder / f"epoch-{state.last_epoch}.pth"
    best = {WATCHED_SCORES[name][0]: folder / f"best-{name}.pth" for name in state.best}
    return replace(
        result,
        step=state.progress.step,
        scores=state.scores,
        best_scores={WATCHED_SCORES[name][0]: score for name, score in state.best.items()},
        weights=weights if task_of(settings).trains_network and weights.exists() else None,
        best_weights={tag: path for tag, path in best.items() if path.exists()},
    )
