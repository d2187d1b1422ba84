"""What a run reads before it builds anything: its JSON, its data and its teachers."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import Literal

from mattekd.config.ds_config import EngineConfig
from mattekd.config.settings import Settings
from mattekd.dataset.checks import spot_check
from mattekd.dataset.sources.split import Split
from mattekd.engine.ds_config import student_config, teacher_config
from mattekd.errors import MattekdError
from mattekd.model.parts import Tappable
from mattekd.training.checkpoints.record import DATA, made_from
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.checkpoints.state import RUN_ID, RunState
from mattekd.training.compiling import check_can_compile
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.passes import open_sets
from mattekd.training.passes.sets import Sets, split_behind, split_of
from mattekd.training.plan import Progress
from mattekd.training.setup.networks import download_start, refiner_rate, resolve_network
from mattekd.training.tasks import task_of
from mattekd.training.teachers import TeacherSource, load_teachers, teacher_sources


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    """With the network, the seed, the crops' shapes and the batch size filled in."""
    config: EngineConfig
    teacher_config: EngineConfig
    sets: Sets
    split: Split
    sources: dict[str, TeacherSource]
    teachers: dict[str, Tappable]
    state: RunState
    """The record of a run that is made from these."""


def read_inputs(settings: Settings, cluster: Cluster, resumed: Resumed | None) -> Inputs:
    """Check the cheap things first, and fail on all ranks if anything fails on one."""
    task = task_of(settings)
    with cluster.together("reading the DeepSpeed JSON"):
        config = student_config(settings, cluster.world_size, cluster.on_gpu)
        for_teacher = teacher_config(settings, config, cluster.on_gpu)
        if settings.compile:
            check_can_compile(config, for_teacher)
        sources = teacher_sources(settings)
        task.check(settings, sources, resuming=resumed is not None)
    settings = _filled_in(settings, config, cluster, resumed)
    split = cluster.broadcast(
        split_of(resumed.checkpoint.state) if resumed else split_behind(settings.checkpoint)
    )
    sets = _list_data(settings, cluster, split)
    with cluster.together("downloading weights"):
        if cluster.leads_node:
            if resumed is None and task.has_network:
                download_start(settings)
            for source in sources.values():
                source.fetch()
    with cluster.together("loading weights"):
        teachers = load_teachers(sources, settings, cluster.device)
    state = RunState(Progress(0, 0, settings.epoch_start, {}), 0, settings=settings.as_json())
    with cluster.together("taking the checksums of what the run is made from"):
        if cluster.rank == 0:
            saved = resumed.checkpoint if resumed else None
            state.made_from = made_from(settings, sources, teachers, saved)
            state.layout = _layout(config, cluster, sets, resumed)
    state = cluster.broadcast(state)
    state.held_out = split.record
    return Inputs(settings, config, for_teacher, sets, split, sources, teachers, state)


def _filled_in(
    settings: Settings, config: EngineConfig, cluster: Cluster, resumed: Resumed | None
) -> Settings:
    with cluster.together("choosing the network"):
        if task_of(settings).has_network:
            settings = resolve_network(settings, resumed.checkpoint if resumed else None)
    seed = settings.seed
    if seed is None:
        seed = (
            resumed.state.settings["seed"] if resumed else cluster.broadcast(secrets.randbits(31))
        )
    return replace(
        settings,
        seed=seed,
        crop_shapes=settings.crop_shapes or _default_crop_shapes(settings, cluster, resumed),
        learning_rate_refiner=refiner_rate(settings),
        batch_size_per_gpu=config.batch_size,
        gradient_accumulation_steps=config.accumulation,
    )


def _default_crop_shapes(
    settings: Settings, cluster: Cluster, resumed: Resumed | None
) -> Literal["few", "published"]:
    if settings.compile:
        return "few"
    if resumed:  # A run keeps its draw. One that is older than the setting had the published one.
        return resumed.state.settings.get("crop_shapes", "published")
    # cuDNN chooses kernels for each new shape, and its cache cannot hold the published shapes'.
    return "few" if cluster.on_gpu else "published"


def _list_data(settings: Settings, cluster: Cluster, split: Split) -> Sets:
    with cluster.together("listing the data"):
        sets = open_sets(settings, task_of(settings).families, split)
        if cluster.leads_node:
            spot_check(sets, settings.max_unreadable_share)
    # Ranks that disagree about the passes, or an epoch's length, would wait for each other.
    sizes = cluster.gather({name: len(samples) for name, samples in sets.items()})
    for rank, own in enumerate(sizes):
        if own != sizes[0]:
            raise MattekdError(
                f"The nodes' data differ. Rank 0 has {sizes[0]}; rank {rank}, {own}."
            )
    return sets


def _layout(
    config: EngineConfig, cluster: Cluster, sets: Sets, resumed: Resumed | None
) -> dict[str, object]:
    run_id = resumed.state.layout.get(RUN_ID) if resumed else None
    return {
        RUN_ID: run_id or secrets.token_hex(16),
        "the number of ranks": cluster.world_size,
        "the engine": str(config),
        "Adam's options": json.dumps(config.optimizer_options),
        "the JSON's scheduler": json.dumps(config.scheduler),
        **{DATA + name: each.fingerprint() for name, each in sets.items() if name != "valid"},
    }
