"""What a run writes under --log-dir: TensorBoard events, metrics.jsonl and its own description."""

import json
import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch.nn.functional as F
import torchvision
from torch import Tensor

from mattekd.config.recipes import as_recipe
from mattekd.errors import MattekdError
from mattekd.storage import atomic
from mattekd.storage.outputs import check_replaceable
from mattekd.training.job import Job
from mattekd.training.reporting.announcement import versions
from mattekd.training.reporting.dashboards import open_dashboards
from mattekd.training.reporting.log_files import EVENTS, EventFile, LogFile

log = logging.getLogger(__name__)

_LARGEST_TILE = 512
_METRICS, _SETTINGS, _STARTS = "metrics.jsonl", "settings.yaml", "starts.jsonl"


class Logs:
    """Rank 0 writes; on the other ranks every method does nothing."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._writes = job.cluster.rank == 0
        with job.cluster.together("opening --log-dir"):
            if self._writes:
                folder = job.settings.log_dir
                folder.mkdir(parents=True, exist_ok=True)
                _set_other_logs_aside(job, folder)
                check_replaceable("--log-dir", folder / _SETTINGS)
                _describe(job, folder)
                self._lines = cleanup.enter_context(LogFile(folder / _METRICS))
                self._boards = [EventFile(folder, cleanup), *open_dashboards(job, cleanup)]

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._writes:
            for board in self._boards:
                board.scalars(step, values)
            strict = {tag: value if math.isfinite(value) else None for tag, value in values.items()}
            self._lines.write(f"{json.dumps({'step': step, **strict})}\n".encode())

    def images(self, step: int, clips: Mapping[str, Tensor]) -> None:
        """Write each (B, T, C, H, W) as a grid with a clip to a row, or stills side by side."""
        if self._writes:
            for tag, clip in clips.items():
                tiles = clip.flatten(0, 1).float().nan_to_num()
                if (shrink := _LARGEST_TILE / max(tiles.shape[-2:])) < 1:
                    tiles = F.interpolate(tiles, scale_factor=shrink, mode="area")
                grid = torchvision.utils.make_grid(tiles, clip.shape[1] if clip.shape[1] > 1 else 8)
                for board in self._boards:
                    board.image(step, tag, grid)


def _set_other_logs_aside(job: Job, folder: Path) -> None:
    if not (folder / _STARTS).exists():
        if (folder / _SETTINGS).exists():
            raise MattekdError(
                f"{folder / _SETTINGS} was not written by a run, and would be overwritten. "
                "Choose another --log-dir."
            )
    elif not _continues_log(job, folder):
        archive = atomic.new_archive(folder)
        for pattern in (f"{EVENTS}.*", _METRICS, _SETTINGS, _STARTS):
            for file in list(folder.glob(pattern)):
                file.rename(archive / file.name)
        log.warning("--log-dir held the logs of another run. They are now in %s.", archive)


def _continues_log(job: Job, folder: Path) -> bool:
    """Return whether the run that last wrote here is this one, or the stage before it."""
    try:
        last = json.loads((folder / _STARTS).read_bytes().splitlines()[-1])
        stated, its_first_step = last["settings"]["checkpoint_dir"], last["step"]
        # Where the checkpoints are now, if they were moved or copied along with the log.
        moved = folder / os.path.relpath(stated, last["settings"]["log_dir"])
        writers = {Path(stated).resolve(), moved.resolve()}
    except (ValueError, LookupError, TypeError):
        return False
    settings, progress = job.settings, job.state.progress
    same_folder = settings.checkpoint_dir.resolve() in writers
    if isinstance(settings.resume, Path):
        return same_folder or any(map(settings.resume.resolve().is_relative_to, writers))
    return same_folder and (progress.iterations > 0 or progress.step > its_first_step)


def _describe(job: Job, folder: Path) -> None:
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "step": job.state.progress.step,
        "ranks": job.cluster.world_size,
        "versions": versions(),
        "settings": job.settings.as_json(),
        "deepspeed": job.config.json,
        "adam": job.config.optimizer_options,
    }
    with (folder / _STARTS).open("a") as file:
        file.write(f"{json.dumps(start)}\n")
    atomic.write_file(folder / _SETTINGS, as_recipe(job.settings).encode())
