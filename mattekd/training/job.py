"""Putting a run together: configuration, data, networks, engines and the state to start from."""

import json
import logging
import secrets
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

from mattekd.config.ds_config import EngineConfig, student_config, teacher_config
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader
from mattekd.errors import MattekdError
from mattekd.memory import keep_compiled_kernels, reuse_freed_memory
from mattekd.training.checkpoints.resume import Resumed, report_changes
from mattekd.training.checkpoints.state import RunState
from mattekd.training.data import glance_at_labels, open_sets
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.engine import check_config
from mattekd.training.learner import Learner
from mattekd.training.networks import build_student, download_start
from mattekd.training.passes import iteration_of
from mattekd.training.plan import Plan
from mattekd.training.teachers import Teachers, teacher_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that training needs, apart from places to write."""

    settings: Settings
    """With the seed and the batch size filled in."""
    cluster: Cluster
    config: EngineConfig
    plan: Plan
    loader: Loader
    learner: Learner
    state: RunState


def build_job(
    settings: Settings, cluster: Cluster, resumed: Resumed | None, cleanup: ExitStack
) -> Job:
    """Check the cheap things first, and fail on all ranks if anything fails on one."""
    keep_compiled_kernels()
    with cluster.together("reading the DeepSpeed JSON"):
        config = student_config(settings, cluster.world_size, cluster.on_gpu)
        for_teacher = teacher_config(settings, config, cluster.on_gpu)
        check_config(config, settings.deepspeed_config)
        check_config(for_teacher, settings.teacher_deepspeed_config)
        sources = teacher_sources(settings)
        if settings.trains_fusion and settings.checkpoint is None and resumed is None:
            raise MattekdError(
                "--passes fusion learns from the mistakes of a trained, frozen network. "
                "Give it as --checkpoint."
            )
    seed = settings.seed
    if seed is None:
        seed = (
            resumed.state.settings["seed"] if resumed else cluster.broadcast(secrets.randbits(31))
        )
    settings = replace(
        settings,
        seed=seed,
        batch_size_per_gpu=config.batch_size,
        gradient_accumulation_steps=config.accumulation,
    )
    has_labeller = not all(source.is_foundation for source in sources.values())
    with cluster.together("listing the data"):
        sets = open_sets(settings, has_labeller)
        if cluster.leads_node:
            glance_at_labels(sets)
    _require_same_data(cluster.gather({name: len(samples) for name, samples in sets.items()}))
    slots = iteration_of(settings, config.batch_size, sets, has_labeller)
    passes = [each for slot in slots for each in slot]
    with cluster.together("downloading weights"):
        if cluster.leads_node:
            if resumed is None:
                download_start(settings)
            for source in sources.values():
                source.fetch()
    with cluster.together("loading weights"):
        teachers = {name: source.load() for name, source in sources.items()}
        student = build_student(settings, seed, teachers, passes, resumed and resumed.checkpoint)
    for module in (student, *teachers.values()):
        # DeepSpeed shares neither buffers nor fp32 values, and the nodes' files may differ.
        module.load_state_dict(cluster.broadcast(module.state_dict()))
    _warn_of_surprises(settings, config, cluster)

    cluster.watchdog.note("starting DeepSpeed")
    if not cluster.on_gpu:
        reuse_freed_memory()
    learner = Learner(
        settings,
        cluster,
        passes,
        (student, config),
        Teachers(teachers, for_teacher),
        resumed.checkpoint.optimizer if resumed else {},
    )
    cleanup.callback(learner.close)
    workers = min(settings.num_workers, cluster.cores)
    loader = Loader(sets, workers, cluster.on_gpu, settings.max_unreadable_share)
    cleanup.callback(loader.close)
    plan = Plan(settings, seed, slots, sets, config.accumulation, cluster.rank, cluster.world_size)
    state = _starting_state(plan, config, resumed)
    learner.engine.loss_scale.load(state.loss_scale)
    return Job(settings, cluster, config, plan, loader, learner, state)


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
        settings=asdict(settings),
        layout={
            "the number of ranks": plan.world_size,
            "the engine": str(config),
            "Adam's options": json.dumps(config.adam),
            **{f"the size of set {name}": len(samples) for name, samples in plan.sets.items()},
        },
    )
    if resumed is None:
        return fresh
    log.info("Resuming from %s, at step %d.", resumed.folder, resumed.state.progress.step)
    report_changes(resumed.state, fresh)
    horizon = settings.schedule_steps or resumed.state.horizon
    if settings.lr_schedule != "constant" and horizon != fresh.horizon:
        log.warning("The schedule keeps its %d iterations; --schedule-steps changes that.", horizon)
    return replace(resumed.state, horizon=horizon, settings=fresh.settings, layout=fresh.layout)


def _warn_of_surprises(settings: Settings, config: EngineConfig, cluster: Cluster) -> None:
    if config.precision != "fp32" and not cluster.on_gpu:
        log.warning("%s runs slowly on a CPU: good for trying a config only.", config.precision)
    if settings.unlabeled and not (settings.wants("unlabeled") or settings.trains_codebook):
        log.warning("--unlabeled is not used: --passes leaves it out.")
    if settings.train_hr and settings.learning_rate_refiner == 0:
        log.warning("--learning-rate-refiner is 0, so --train-hr will not train the refiner.")
    if settings.checkpoint and settings.backbone_weights:
        log.warning("--backbone-weights is not used: --checkpoint has the backbone's weights.")
