"""Running one stage, or several that hand their weights on."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from mattekd.config.settings import Settings
from mattekd.training.checkpoints.resume import find_resumed, in_subfolder, name_run
from mattekd.training.checkpoints.run_folder import RunFolder
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.dry_run import dry_run
from mattekd.training.job import build_job
from mattekd.training.reporting.logs import announce
from mattekd.training.tasks import task_of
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
        task = task_of(settings)
        if not (task.is_done(settings, cluster) or _run_stage(settings, cluster, stopper)):
            return
        if task.trains_network and not settings.dry_run:
            handed_on = settings.checkpoint_dir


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
