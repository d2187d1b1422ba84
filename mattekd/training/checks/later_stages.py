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
from mattekd.errors import MattekdError
from mattekd.model.plugged import build_network
from mattekd.storage.checkpoint import Checkpoint
from mattekd.storage.weights import write_with_adapters
from mattekd.training.checks.data import sets_of
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.job import build_job
from mattekd.training.reporting.status import Workload
from mattekd.training.tasks import task_of
from mattekd.training.teachers import teacher_sources

log = logging.getLogger(__name__)

Stages = Mapping[str | None, Settings]


def check_later_stages(stages: Stages, cluster: Cluster) -> dict[Path, Workload]:
    """Build every job but the first, which is about to be built anyway.

    Return the work of each, by its --checkpoint-dir.
    """
    workloads: dict[Path, Workload] = {}

    def build(settings: Settings, cluster: Cluster) -> dict[str, Tensor]:
        if settings is not next(iter(stages.values())):
            with ExitStack() as cleanup:
                job = build_job(settings, cluster, None, cleanup)
                workloads[settings.checkpoint_dir] = Workload.of(job)
        return {}

    if len(stages) > 1:
        log.info("Checking that the later stages can start.")
        with silenced():  # Each stage gives its notices when it runs.
            try_stages(stages, cluster, build)
    return workloads


def try_stages(
    stages: Stages, cluster: Cluster, attempt: Callable[[Settings, Cluster], dict[str, Tensor]]
) -> None:
    """Attempt each stage, with untrained weights in place of those that it would be handed.

    An attempt returns the adapters that it would hand on.
    """
    unfinished, adapters = list[Settings](), dict[str, Tensor]()
    with TemporaryDirectory(prefix="mattekd-") as folder:
        stand_in = Path(folder, "handed-on.pth")
        for stage, settings in stages.items():
            if task_of(settings).is_done(settings, cluster):
                continue
            if stage is not None:
                log.info("Stage %s", stage)
            trained = [each for each in unfinished if task_of(each).trains_network]
            try:
                if trained and not settings.inherit:  # That makes its own stand-in.
                    with cluster.together("writing stand-in weights"):
                        last = trained[-1]
                        weights = build_network(last.model_variant, widths=last.widths).state_dict()
                        write_with_adapters(stand_in, Checkpoint(weights, adapters, {}, {}))
                    settings = replace(settings, checkpoint=stand_in, backbone_weights=None)
                if any(cluster.gather(any(_waits_for(settings, each) for each in unfinished))):
                    log.warning(
                        "Stage %s needs an earlier one's result, so only its data is tried.", stage
                    )
                    with cluster.together("listing the data"):
                        spot_check(sets_of(settings), settings.max_unreadable_share)
                else:
                    adapters |= attempt(settings, cluster)
            except MattekdError as error:
                message = str(error).replace(str(stand_in), "the earlier stage's network")
                raise MattekdError(f"Stage {stage}: {message}" if stage else message) from error
            unfinished.append(settings)


def _waits_for(settings: Settings, earlier: Settings) -> bool:
    """Return whether a teacher, or a file that a term reads, may come from the earlier stage."""
    if settings.distill_terms and not task_of(earlier).has_network:
        return True
    sources = teacher_sources(settings).values()
    teachers = (Path(source.location).resolve() for source in sources if source.location)
    return any(path.is_relative_to(earlier.checkpoint_dir.resolve()) for path in teachers)
