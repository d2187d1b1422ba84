"""Putting a run together: its data, networks and engines, and the state to start from."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from mattekd.config.ds_config import EngineConfig
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.memory import keep_compiled_kernels, reuse_freed_memory
from mattekd.training.checkpoints.record import carried_on
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.checkpoints.state import RunState
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.inputs import read_inputs
from mattekd.training.learner import Learner
from mattekd.training.passes import iteration_of
from mattekd.training.passes.sets import Sets
from mattekd.training.plan import Plan
from mattekd.training.schedule import Schedule
from mattekd.training.setup.inheriting import check_inheritance, inherited_start
from mattekd.training.setup.labelling import Labeller, labelled_sets
from mattekd.training.setup.networks import saved_extras
from mattekd.training.tasks import task_of
from mattekd.training.teachers import labeller_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that training needs, apart from places to write."""

    settings: Settings
    """With the network, the seed, the crops' shapes and the batch size filled in."""
    cluster: Cluster
    config: EngineConfig
    plan: Plan
    loader: Loader
    learner: Learner
    state: RunState
    schedule: Schedule


def build_job(
    settings: Settings,
    cluster: Cluster,
    resumed: Resumed | None,
    cleanup: ExitStack,
    interrupted: Callable[[], bool] | None = None,
) -> Job:
    """Return the job, or fail on all ranks if anything fails on one.

    All ranks ask `interrupted` together, while labels are made. Without it this is a trial, which
    makes a few labels and does not keep them.
    """
    keep_compiled_kernels()
    started, inputs = time.monotonic(), read_inputs(settings, cluster, resumed)
    settings, config, sets, teachers = inputs.settings, inputs.config, inputs.sets, inputs.teachers
    state, saved, seed = inputs.state, resumed.checkpoint if resumed else None, settings.seed
    assert seed is not None
    if resumed is not None:
        log.info("Resuming from %s, at step %d.", resumed.folder, resumed.state.progress.step)
        state = carried_on(resumed.state, state, settings, resumed.folder)
    task_type, labeller = task_of(settings), labeller_of(inputs.sources)
    if inherits := settings.inherit and saved is None and settings.checkpoint is None:
        check_inheritance(settings, teachers)
    _warn_of_surprises(settings, config, cluster, sets)
    if not cluster.on_gpu:
        reuse_freed_memory()
    if settings.labels and labeller and "unlabeled" in sets:
        teacher = Labeller(teachers[labeller], inputs.sources[labeller])
        sets |= labelled_sets(settings, sets, teacher, cluster, interrupted, cleanup)
    slots = iteration_of(settings, config.batch_size, sets, task_type.families)
    passes = [each for slot in slots for each in slot]
    with cluster.together("loading weights"):
        torch.manual_seed(seed % 2**63)
        start = saved
        if inherits:
            first = passes[0]
            start = inherited_start(settings, teachers, first, sets[first.name])
        extras = saved_extras(settings, start, state.checksums())
        task = task_type(settings, passes, teachers, start, extras)
    for module in (task, *teachers.values()):
        # DeepSpeed shares neither buffers nor fp32 values, and the nodes' files may differ.
        # From the CPU, since a GPU's tensor would be unpickled on that GPU by every rank.
        module.load_state_dict(cluster.broadcast(module.cpu().state_dict()))

    cluster.watchdog.note("starting DeepSpeed")
    learner = Learner(task, inputs, cluster, saved)
    cleanup.callback(learner.close)
    workers = min(settings.num_workers, cluster.cores)
    loader = Loader(sets, workers, cluster.on_gpu, settings.max_unreadable_share)
    cleanup.callback(loader.close)
    plan = Plan(settings, seed, slots, sets, config.accumulation, cluster.rank, cluster.world_size)
    if resumed is None:
        state.progress, state.validation_due = plan.start(), inherits  # That may be hard to beat.
    state.last_epoch = state.progress.epoch - (passes[0].name not in state.progress.positions)
    state.layout |= {f"the size of set {name}": len(samples) for name, samples in sets.items()}
    learner.engine.loss_scale.load(state.loss_scale)
    if resumed is not None and _same_streams(resumed.state, state):
        learner.carried.load(resumed.checkpoint.optimizer)
    rates = {name: group.rate for name, group in learner.engine.groups.items()}
    schedule = Schedule(plan, state, config.scheduler, rates, started)
    return Job(settings, cluster, config, plan, loader, learner, state, schedule)


def _same_streams(before: RunState, now: RunState) -> bool:
    """Whether the carried states still belong to the clips that come next, and to the teachers."""
    shaping = ["seed", "stream_length", "frame_size", "resolution_lr", "seq_length_lr"]
    shaping += ["batch_size_per_gpu", "gradient_accumulation_steps", "crop_shapes", "teacher_size"]
    return (
        all(before.settings.get(name) == now.settings.get(name) for name in shaping)
        and all(before.layout.get(name, value) == value for name, value in now.layout.items())
        and before.checksums().items() <= now.checksums().items()
    )


def _warn_of_surprises(
    settings: Settings, config: EngineConfig, cluster: Cluster, sets: Sets
) -> None:
    if config.precision != "fp32" and not cluster.on_gpu:
        log.warning("%s runs slowly on a CPU: good for trying a config only.", config.precision)
    if settings.compile and not cluster.on_gpu:
        log.warning("--compile is meant for a GPU. On the CPU that we tried, it slows a step down.")
    if settings.unlabeled and not any(isinstance(each, UnlabeledSet) for each in sets.values()):
        log.warning("--unlabeled is not used: --passes leaves it out.")
    if settings.inherit and settings.backbone_weights:
        log.warning("--backbone-weights is not used: --inherit gives the backbone its weights.")
    if settings.checkpoint and settings.backbone_weights:
        log.warning("--backbone-weights is not used: --checkpoint has the backbone's weights.")
