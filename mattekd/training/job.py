"""Putting a run together: configuration, data, networks, engines and the state to start from."""

import json
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

import torch

from mattekd.config.ds_config import EngineConfig
from mattekd.config.settings import Settings
from mattekd.dataset.checks import glance
from mattekd.dataset.loader import Loader
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.errors import MattekdError
from mattekd.memory import keep_compiled_kernels, reuse_freed_memory
from mattekd.training.checkpoints.resume import Resumed, report_changes
from mattekd.training.checkpoints.state import RUN_ID, RunState
from mattekd.training.compiling import check_can_compile
from mattekd.training.data import Sets, split_behind, split_of
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.ds_config import student_config, teacher_config
from mattekd.training.inheriting import check_inheritance, inherited_start
from mattekd.training.labelling import Labeller, labelled_sets
from mattekd.training.learner import Learner
from mattekd.training.networks import download_start, refiner_rate, resolve_network
from mattekd.training.passes import iteration_of, open_sets
from mattekd.training.plan import Plan
from mattekd.training.schedule import Schedule, schedule_of
from mattekd.training.tasks import task_of
from mattekd.training.teachers import Teachers, labeller_of, load_teachers, teacher_sources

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
    """Check the cheap things first, and fail on all ranks if anything fails on one.

    All ranks ask `interrupted` together, while labels are made. Without it this is a trial, which
    makes a few labels and does not keep them.
    """
    keep_compiled_kernels()
    task_type = task_of(settings)
    saved = resumed.checkpoint if resumed else None
    with cluster.together("reading the DeepSpeed JSON"):
        config = student_config(settings, cluster.world_size, cluster.on_gpu)
        for_teacher = teacher_config(settings, config, cluster.on_gpu)
        if settings.compile:
            check_can_compile(config, for_teacher)
        sources = teacher_sources(settings)
        task_type.check(settings, sources, resuming=resumed is not None)
    with cluster.together("choosing the network"):
        if task_type.has_network:
            settings = resolve_network(settings, saved)
    seed = settings.seed
    if seed is None:
        seed = (
            resumed.state.settings["seed"] if resumed else cluster.broadcast(secrets.randbits(31))
        )
    settings = replace(
        settings,
        seed=seed,
        crop_shapes=settings.crop_shapes or _default_crop_shapes(settings, cluster, resumed),
        learning_rate_refiner=refiner_rate(settings),
        batch_size_per_gpu=config.batch_size,
        gradient_accumulation_steps=config.accumulation,
    )
    labeller = labeller_of(sources)
    has_labeller = labeller is not None
    split = cluster.broadcast(split_of(saved.state) if saved else split_behind(settings.checkpoint))
    with cluster.together("listing the data"):
        sets = open_sets(settings, has_labeller, task_type.families, split)
        if cluster.leads_node:
            glance(sets, settings.max_unreadable_share)
    _require_same_data(cluster.gather({name: len(samples) for name, samples in sets.items()}))
    with cluster.together("downloading weights"):
        if cluster.leads_node:
            if resumed is None and task_type.has_network:
                download_start(settings)
            for source in sources.values():
                source.fetch()
    with cluster.together("loading weights"):
        teachers = load_teachers(sources, settings, cluster.device)
        if inherits := settings.inherit and saved is None and settings.checkpoint is None:
            check_inheritance(settings, teachers)
    _warn_of_surprises(settings, config, cluster, sets)
    if not cluster.on_gpu:
        reuse_freed_memory()
    if settings.labels and labeller and "unlabeled" in sets:
        teacher = Labeller(teachers[labeller], sources[labeller])
        sets |= labelled_sets(settings, sets, teacher, cluster, interrupted, cleanup)
    slots = iteration_of(settings, config.batch_size, sets, has_labeller, task_type.families)
    passes = [each for slot in slots for each in slot]
    with cluster.together("loading weights"):
        torch.manual_seed(seed % 2**63)
        start = saved
        if inherits:
            first = passes[0]
            start = inherited_start(settings, teachers, first, sets[first.name])
        task = task_type(settings, passes, teachers, start)
    for module in (task, *teachers.values()):
        # DeepSpeed shares neither buffers nor fp32 values, and the nodes' files may differ.
        # From the CPU, since a GPU's tensor would be unpickled on that GPU by every rank.
        module.load_state_dict(cluster.broadcast(module.cpu().state_dict()))

    cluster.watchdog.note("starting DeepSpeed")
    running = Teachers(teachers, sources, for_teacher, settings.compile)
    learner = Learner(task, running, cluster, config, saved)
    cleanup.callback(learner.close)
    workers = min(settings.num_workers, cluster.cores)
    loader = Loader(sets, workers, cluster.on_gpu, settings.max_unreadable_share)
    cleanup.callback(loader.close)
    plan = Plan(settings, seed, slots, sets, config.accumulation, cluster.rank, cluster.world_size)
    state = _starting_state(plan, config, resumed)
    state.held_out = split.record
    state.validation_due |= inherits  # Such a start may be hard to beat.
    run_id = resumed.state.layout.get(RUN_ID) if resumed else None
    state.layout[RUN_ID] = run_id or cluster.broadcast(secrets.token_hex(16))
    learner.engine.loss_scale.load(state.loss_scale)
    if resumed is not None and _same_streams(resumed.state, state):
        learner.carried.load(resumed.checkpoint.optimizer)
    rates = {name: group.rate for name, group in learner.engine.groups.items()}
    schedule = schedule_of(settings, config.scheduler, rates, state.horizon)
    return Job(settings, cluster, config, plan, loader, learner, state, schedule)


def _default_crop_shapes(
    settings: Settings, cluster: Cluster, resumed: Resumed | None
) -> Literal["few", "published"]:
    if settings.compile:
        return "few"
    if resumed:  # A run keeps its draw. One that is older than the setting had the published one.
        return resumed.state.settings.get("crop_shapes", "published")
    # cuDNN chooses kernels for each new shape, and its cache cannot hold the published shapes'.
    return "few" if cluster.on_gpu else "published"


def _require_same_data(sizes: list[dict[str, int]]) -> None:
    # Ranks that disagree about the passes, or an epoch's length, would wait for each other.
    for rank, own in enumerate(sizes):
        if own != sizes[0]:
            raise MattekdError(
                f"The nodes' data differ. Rank 0 has {sizes[0]}; rank {rank}, {own}."
            )


def _starting_state(plan: Plan, config: EngineConfig, resumed: Resumed | None) -> RunState:
    settings = plan.settings
    epochs = settings.epoch_end - settings.epoch_start
    fresh = RunState(
        plan.start(),
        horizon=settings.schedule_steps or epochs * plan.iterations_per_epoch,
        settings=settings.as_json(),
        layout={
            "the number of ranks": plan.world_size,
            "the engine": str(config),
            "Adam's options": json.dumps(config.optimizer_options),
            "the JSON's scheduler": json.dumps(config.scheduler),
            **{f"the size of set {name}": len(samples) for name, samples in plan.sets.items()},
        },
    )
    if resumed is None:
        return fresh
    log.info("Resuming from %s, at step %d.", resumed.folder, resumed.state.progress.step)
    report_changes(resumed.state, fresh)
    horizon = settings.schedule_steps or resumed.state.horizon
    if (config.scheduler or settings.lr_schedule != "constant") and horizon != fresh.horizon:
        log.warning("The schedule keeps its %d iterations; --schedule-steps changes that.", horizon)
    return replace(resumed.state, horizon=horizon, settings=fresh.settings, layout=fresh.layout)


def _same_streams(before: RunState, now: RunState) -> bool:
    """Whether the carried states still belong to the clips that come next."""
    shaping = ["seed", "stream_length", "frame_size", "resolution_lr", "seq_length_lr", "labels"]
    shaping += ["batch_size_per_gpu", "gradient_accumulation_steps", "teacher_checkpoint"]
    shaping += ["crop_shapes"]
    same_settings = all(before.settings.get(name) == now.settings[name] for name in shaping)
    return same_settings and now.layout.items() <= before.layout.items()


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
