"""Deciding where a run writes, and what it carries on from."""

import glob
import logging
import re
import time
from pathlib import Path
from typing import NamedTuple

from mattekd.config.settings import Settings
from mattekd.errors import MattekdError
from mattekd.storage.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    checkpoints_in,
    newest_checkpoint,
)
from mattekd.storage.runs import RUN_FILE, Result, read_record, result_without_checkpoint
from mattekd.storage.weights import read_weights
from mattekd.training.checkpoints.state import RunState
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.tasks import task_of, task_that_saved

log = logging.getLogger(__name__)


class Resumed(NamedTuple):
    folder: Path
    checkpoint: Checkpoint
    state: RunState
    on_this_node: bool = True
    is_result: bool = False
    """True for a finished run's weights file, which has nothing to train on with."""


def name_run(settings: Settings, cluster: Cluster) -> str | None:
    """Return the subfolder for --run-name: a new one or, with `--resume auto`, the newest."""
    if settings.run_name is None:
        return None
    stamped = re.compile(rf"{re.escape(settings.run_name)}-\d{{8}}-\d{{6}}")
    folders = settings.checkpoint_dir.glob(f"{glob.escape(settings.run_name)}-*")
    earlier = [f.name for f in folders if settings.resume == "auto" and stamped.fullmatch(f.name)]
    new = cluster.broadcast(f"{settings.run_name}-{time.strftime('%Y%m%d-%H%M%S')}")
    return max((name for names in cluster.gather(earlier) for name in names), default=new)


def find_resumed(settings: Settings, cluster: Cluster) -> Resumed | None:
    """Return the newest whole checkpoint on any node's disk. The other nodes are sent a copy."""
    if settings.resume is None:
        return None
    auto = settings.resume == "auto"
    path = settings.checkpoint_dir if auto else Path(settings.resume)
    found, damage = None, None
    with cluster.together("reading a checkpoint"):
        try:
            found = _newest(path, settings) if cluster.leads_node else None
        except DamagedCheckpointError as error:
            damage = str(error)
    offers = cluster.gather(found.state.saved_at if found else None)
    damage = next(filter(None, cluster.gather(damage)), None)
    if not any(offers):
        if damage:
            raise MattekdError(f"--resume: {damage}")
        if not auto:
            raise MattekdError(
                f"--resume: {path} is not an engine checkpoint, and holds none. "
                "To start from plain weights, use --checkpoint."
            )
        with cluster.together("looking for an earlier run"):
            _refuse_unknown_weights(settings)
        log.info("There is nothing to resume in %s: starting afresh.", path)
        return None
    if damage:
        log.warning("%s Using another node's copy.", damage)
    latest = max(filter(None, offers))
    found = cluster.broadcast(found, offers.index(latest))
    assert found is not None
    if auto and settings.checkpoint and found.state.settings["epoch_start"] != settings.epoch_start:
        log.info("%s is from a run with another --epoch-start: using --checkpoint.", found.folder)
        return None
    if task_that_saved(found.state.settings) is not task_of(settings):
        raise MattekdError(
            f"--resume: {found.folder} is from another kind of run (see --passes), which this one "
            "cannot carry on. Give this run a --checkpoint-dir of its own, and use --checkpoint "
            "to start from those weights."
        )
    optimizers = found.state.settings.get("optimizer", "adam"), settings.optimizer
    if len(set(optimizers)) > 1 and set(optimizers) != {"adam", "adamw"}:
        raise MattekdError(
            f"--resume: {found.folder} was trained with --optimizer {optimizers[0]}. To go on from "
            f"its weights with {optimizers[1]}, give it as --checkpoint instead."
        )
    if found.is_result and not found.state.has_ended(settings):
        raise MattekdError(
            f"{found.folder} is from a finished run whose checkpoints are gone. To train on from "
            "its weights, give it as --checkpoint and leave out --resume."
        )
    return found._replace(on_this_node=offers[cluster.rank] == latest)


def find_result(settings: Settings, cluster: Cluster) -> Resumed | None:
    """Return the run that made a result which lies outside --checkpoint-dir, if it is known."""
    record = task_of(settings).record_file(settings)
    result = cluster.first_found("reading a finished run's record", lambda: read_record(record))
    return _finished(result) if result else None


def _finished(result: Result) -> Resumed:
    weights = read_weights(result.file) if result.file.suffix == ".pth" else {}
    checkpoint = Checkpoint(weights, {}, {}, result.state)
    return Resumed(result.file, checkpoint, RunState.from_json(result.state), is_result=True)


def _newest(path: Path, settings: Settings) -> Resumed | None:
    if result := result_without_checkpoint(path):
        finished = _finished(result)
        if finished.state.has_ended(settings) or not checkpoints_in(path):
            return finished
    newest = newest_checkpoint(path)
    return Resumed(*newest, RunState.from_json(newest[1].state)) if newest else None


def _refuse_unknown_weights(settings: Settings) -> None:
    """Without a record, nothing tells whether the run that wrote the last epoch was finished."""
    folder = settings.checkpoint_dir
    names = (f"epoch-{epoch}.pth" for epoch in (settings.epoch_start, settings.epoch_end - 1))
    for file in map(folder.joinpath, (*names, *task_of(settings).output_files)):
        if file.is_file() and not (folder / RUN_FILE).exists():
            raise MattekdError(
                f"{folder} holds {file.name}, but no checkpoint to resume. To train on from those "
                "weights, give --checkpoint in place of --resume. Or choose another "
                "--checkpoint-dir."
            )
