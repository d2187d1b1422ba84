"""Setting up later stages before the earlier ones have run, to find now what would stop them."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from mattekd.config.settings import Settings
from mattekd.console import silenced
from mattekd.dataset.checks import spot_check
from mattekd.errors import MattekdError, blaming
from mattekd.model import MattingNetwork
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import write_with_adapters
from mattekd.training.checks.data import sets_of
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.job import build_job
from mattekd.training.tasks import task_of
from mattekd.training.teachers import teacher_sources

log = logging.getLogger(__name__)

Stages = Mapping[str | None, Settings]


def check_later_stages(stages: Stages, cluster: Cluster) -> None:
    """Build every job but the first, which is about to be built anyway."""
    if len(stages) == 1:
        return

    def build(stage: str | None, settings: Settings) -> None:
        if stage != next(iter(stages)):
            with ExitStack() as cleanup:
                build_job(settings, cluster, None, cleanup)

    log.info("Checking that the later stages can start.")
    with silenced():  # Each stage gives its notices when it runs.
        try_stages(stages, cluster, build)


def try_stages(
    stages: Stages,
    cluster: Cluster,
    attempt: Callable[[str | None, Settings], dict[str, Tensor] | None],
) -> None:
    """Attempt each stage, with untrained weights in place of those that it would be handed.

    An attempt may return its adapters, for the next stage.
    """
    adapters: dict[str, Tensor] = {}
    unfinished: list[Settings] = []
    with TemporaryDirectory(prefix="mattekd-") as folder:
        stand_in = Path(folder, "handed-on.pth")
        for stage, settings in stages.items():
            task = task_of(settings)
            if task.is_done(settings, cluster):
                continue
            with blaming("" if stage is None else f"Stage {stage}: "):
                trained = [each for each in unfinished if task_of(each).trains_network]
                if trained and not settings.inherit:  # That makes its own stand-in.
                    with cluster.together("writing stand-in weights"):
                        network = MattingNetwork(
                            trained[-1].model_variant, widths=trained[-1].widths
                        )
                        write_with_adapters(
                            stand_in, Checkpoint(network.state_dict(), adapters, {}, {})
                        )
                    settings = replace(settings, checkpoint=stand_in, backbone_weights=None)
                if any(cluster.gather(any(_waits_for(settings, each) for each in unfinished))):
                    log.warning(
                        "Stage %s needs an earlier one's result, so only its data is tried.", stage
                    )
                    with cluster.together("listing the data"):
                        spot_check(sets_of(settings), settings.max_unreadable_share)
                else:
                    try:
                        left = attempt(stage, settings)
                        adapters = left or {} if task.trains_network else adapters
                    except MattekdError as error:
                        message = str(error).replace(str(stand_in), "the earlier stage's network")
                        raise MattekdError(message) from error
            unfinished.append(settings)


def _waits_for(settings: Settings, earlier: Settings) -> bool:
    """Return whether a teacher, or a file that a term reads, may come from the earlier stage."""
    if settings.distill_terms and not task_of(earlier).has_network:
        return True
    sources = teacher_sources(settings).values()
    teachers = (Path(source.location).resolve() for source in sources if source.location)
    return any(path.is_relative_to(earlier.checkpoint_dir.resolve()) for path in teachers)
