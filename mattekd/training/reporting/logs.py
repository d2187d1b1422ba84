"""What a run writes under --log-dir: TensorBoard events, metrics.jsonl and its own description."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.nn.functional as F
import torchvision
from torch import Tensor
from torch.profiler import profile, schedule, tensorboard_trace_handler

from mattekd.config.ds_config import Json
from mattekd.config.recipes import as_recipe
from mattekd.errors import first_line
from mattekd.storage import atomic
from mattekd.storage.outputs import MARK, check_ours, check_replaceable
from mattekd.training.checkpoints.state import RUN_ID
from mattekd.training.job import Job
from mattekd.training.reporting.announcement import versions
from mattekd.training.reporting.dashboards import Dashboard, open_dashboards
from mattekd.training.reporting.log_files import EVENTS, EventFile, LogFile

log = logging.getLogger(__name__)

_LARGEST_TILE = 512
_METRICS, _SETTINGS, _STARTS = "metrics.jsonl", "settings.yaml", "starts.jsonl"


class Logs:
    """Rank 0 writes, and a log that fails does not end the run. Other ranks write nothing."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._job, self._folder, self._writes = job, job.settings.log_dir, job.cluster.rank == 0
        self._boards, self._failed = dict[str, Dashboard](), set[str]()
        self._profiler: profile | None = None
        with job.cluster.together("opening --log-dir"):
            if self._writes:
                check_replaceable("--log-dir", self._folder / _SETTINGS)
                if not (self._folder / _STARTS).exists():  # It vouches for the releases' files.
                    check_ours("--log-dir", [self._folder / _SETTINGS])
                self._open(cleanup)
        # A resumed run's weights are made by its old settings until it has saved new ones.
        if not job.state.progress.iterations or not job.schedule.remaining:
            self.record_settings()

    def _open(self, cleanup: ExitStack) -> None:
        self._writes = False  # Unless there is room to keep this run's logs apart from another's.
        with self._writing("--log-dir"):
            _set_other_logs_aside(self._job, self._folder)
            self._writes, self._boards["--log-dir"] = True, EventFile(self._folder)
        self._append(_STARTS, _start_of(self._job))
        self._boards |= open_dashboards(self._job, cleanup)
        if self._job.settings.profile and (remaining := self._job.schedule.remaining):
            # The first iterations choose kernels, and are logged at length.
            turns = schedule(wait=0, warmup=min(2, remaining - 1), active=3, repeat=1)
            profiler = profile(schedule=turns, on_trace_ready=self._write_trace)
            self._profiler = cleanup.enter_context(profiler)
            self._job.learner.stopwatch.names_parts = True

    def end_iteration(self) -> None:
        if self._profiler is not None:
            self._profiler.step()

    def _write_trace(self, profiler: profile) -> None:
        self._job.learner.stopwatch.names_parts = False
        with self._writing("--profile"):
            tensorboard_trace_handler(str(self._folder), "trace")(profiler)
            log.info("The profiler's trace is in %s.", self._folder)

    def record_settings(self) -> None:
        if self._writes:
            with self._writing("--log-dir"):
                recipe = f"# {MARK}\n{as_recipe(self._job.state.settings)}"
                atomic.write_file(self._folder / _SETTINGS, recipe.encode())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, board in self._boards.items():
            with self._writing(name):
                board.scalars(step, values)
        strict = {tag: value if math.isfinite(value) else None for tag, value in values.items()}
        self._append(_METRICS, {"step": step, "time": round(time.time(), 3), **strict})

    def images(self, step: int, clips: Mapping[str, Tensor]) -> None:
        """Write each (B, T, C, H, W) as a grid with a clip to a row, or stills side by side."""
        for tag, clip in clips.items() if self._writes else ():
            tiles = clip.flatten(0, 1).float().nan_to_num()
            if (shrink := _LARGEST_TILE / max(tiles.shape[-2:])) < 1:
                tiles = F.interpolate(tiles, scale_factor=shrink, mode="area")
            grid = torchvision.utils.make_grid(tiles, clip.shape[1] if clip.shape[1] > 1 else 8)
            for name, board in self._boards.items():
                with self._writing(name):
                    board.image(step, tag, grid)

    def _append(self, name: str, entry: Json) -> None:
        if self._writes:
            with self._writing("--log-dir"):
                LogFile(self._folder / name).write(f"{json.dumps(entry)}\n".encode())

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A full disk, or any of a dashboard's own.
            if name not in self._failed:
                gap = "Training goes on, and it will have a gap."
                log.warning("%s failed: %s. %s", name, first_line(error), gap)
            self._failed.add(name)


def _set_other_logs_aside(job: Job, folder: Path) -> None:
    if (folder / _STARTS).exists() and not _continues_log(job, folder):
        archive = atomic.new_archive(folder)
        for pattern in (f"{EVENTS}.*", _METRICS, _SETTINGS, _STARTS):
            for file in list(folder.glob(pattern)):
                file.rename(archive / file.name)
        log.warning("--log-dir held the logs of another run. They are now in %s.", archive)


def _continues_log(job: Job, folder: Path) -> bool:
    """Return whether the run that last wrote here is this one, or the stage before it."""
    settings, progress, last = job.settings, job.state.progress, None
    for line in (folder / _STARTS).read_bytes().splitlines():
        with suppress(ValueError):  # A kill may have left half a line.
            last = json.loads(line)
    if last is None:  # The disk was full.
        return progress.iterations > 0
    try:
        if last.get("run") == job.state.layout[RUN_ID]:
            return True
        stated, its_first_step = last["settings"]["checkpoint_dir"], last["step"]
        # Where the checkpoints are now, if they were moved or copied along with the log.
        moved = folder / os.path.relpath(stated, last["settings"]["log_dir"])
        writers = {Path(stated).resolve(), moved.resolve()}
    except (AttributeError, ValueError, LookupError, TypeError):
        return False
    same_folder = settings.checkpoint_dir.resolve() in writers
    if isinstance(settings.resume, Path):
        return same_folder or any(map(settings.resume.resolve().is_relative_to, writers))
    return same_folder and (progress.iterations > 0 or progress.step > its_first_step)


def _start_of(job: Job) -> Json:
    teachers = job.learner.teachers
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "run": job.state.layout[RUN_ID],
        "step": job.state.progress.step,
        "ranks": job.cluster.world_size,
        "versions": versions(),
        "settings": job.settings.as_json() if job.schedule.remaining else job.state.settings,
        "made_from": job.state.made_from,
        "deepspeed": job.config.json,
        "teacher_deepspeed": teachers.config.json if teachers.in_deepspeed else None,
        "adam": job.config.optimizer_options,
    }
