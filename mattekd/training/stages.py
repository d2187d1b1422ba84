"""Running one stage, or several that hand their weights on."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mattekd.config.settings import Settings
from mattekd.distill.codebook import read_codebook, write_codebook
from mattekd.training.checkpoints.resume import find_resumed, in_subfolder, name_run
from mattekd.training.checkpoints.run_folder import RunFolder
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.dry_run import dry_run
from mattekd.training.job import build_job
from mattekd.training.reporting.logs import announce
from mattekd.training.trainer import Trainer

log = logging.getLogger(__name__)


def run_stages(stages: Mapping[str | None, Settings], cluster: Cluster, stopper: Stopper) -> None:
    """Run the stages in order, each in a subfolder of its name, until one is stopped."""
    run_name = name_run(next(iter(stages.values())), cluster)
    handed_on = None
    for stage, settings in stages.items():
        for subfolder in filter(None, (run_name, stage)):
            settings = in_subfolder(settings, subfolder)
        if stage is not None:
            log.info("Stage %s", stage)
        if handed_on is not None:
            settings = replace(settings, checkpoint=handed_on, backbone_weights=None)
        if settings.trains_codebook and _codebook_exists(settings, cluster):
            log.info("%s exists, so it is not trained again.", settings.codebook)
        elif not _run_stage(settings, cluster, stopper):
            return
        if settings.trains_network and not settings.dry_run:
            handed_on = settings.checkpoint_dir


def _codebook_exists(settings: Settings, cluster: Cluster) -> bool:
    """Return whether any node has the file. If so, all are given it."""
    path = Path(settings.codebook).expanduser()
    with cluster.together("reading --codebook"):
        own = read_codebook(path) if cluster.leads_node and path.exists() else None
    holders = cluster.gather(own is not None)
    if not any(holders):
        return False
    vectors = cluster.broadcast(own, holders.index(True))
    with cluster.together("writing --codebook"):
        if cluster.leads_node and own is None and vectors is not None:
            write_codebook(path, vectors)
    return True


def _run_stage(settings: Settings, cluster: Cluster, stopper: Stopper) -> bool:
    with ExitStack() as cleanup:
        resumed = find_resumed(settings, cluster)
        job = build_job(settings, cluster, resumed, cleanup)
        if settings.dry_run:
            announce(job)
            dry_run(job)
            return True
        folder = RunFolder(settings, cluster, resumed, cleanup)
        announce(job)
        return Trainer(job, folder, stopper, cleanup).run()
