"""The monitors of the DeepSpeed JSON, which get what the run's own log gets."""

import csv
import errno
import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from mattekd.config.ds_config import Json
from mattekd.errors import MattekdError, first_line, require
from mattekd.paths import user_path
from mattekd.training.checkpoints.state import RUN_ID
from mattekd.training.job import Job
from mattekd.training.reporting.log_files import EventFile

log = logging.getLogger(__name__)


class Dashboard(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def image(self, step: int, tag: str, picture: Tensor) -> None: ...


def open_dashboards(job: Job, cleanup: ExitStack) -> dict[str, Dashboard]:
    boards = {}
    for name, options in job.config.monitors.items():
        if name == "tensorboard" and _folder(options).resolve() == job.settings.log_dir.resolve():
            continue  # The run's own events are there already.
        try:
            boards[f'"{name}"'] = _OPENERS[name](options, job, cleanup)
        except Exception as error:  # The libraries have many of their own.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                log.warning('"%s" cannot start: %s. Training goes on.', name, first_line(error))
                continue
            raise MattekdError(
                f'{job.settings.deepspeed_config}: "{name}" cannot start: {first_line(error)}'
            ) from error
    return boards


class _CsvFiles:
    """A file for each tag, named and headed as DeepSpeed's are."""

    def __init__(self, options: Json, job: Job, cleanup: ExitStack) -> None:
        self._folder = _own_folder(options, job)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            path = self._folder / f"{re.sub('[/ ]', '_', tag)}.csv"
            with path.open("a", newline="", encoding="utf-8") as file:
                heading = [] if file.tell() else [("step", tag.rpartition("/")[2])]
                csv.writer(file).writerows([*heading, (step, value)])

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        pass


class _Wandb:
    def __init__(self, options: Json, job: Job, cleanup: ExitStack) -> None:
        self._wandb = require("wandb", "wandb")
        run = self._wandb.init(
            project=options["project"],
            group=options["group"],
            entity=options["team"],
            dir=os.environ.get("WANDB_DIR", job.settings.log_dir),
            id=os.environ.get("WANDB_RUN_ID", job.state.layout[RUN_ID]),
            resume="allow",
            reinit="create_new",  # A program that calls `mattekd.train` may have a run of its own.
            config=_description(job),
        )
        self._run = run
        # Not as a context manager, which prints the traceback of any error.
        cleanup.push(lambda failure, *_: run.finish(exit_code=int(failure is not None)))
        # W&B drops a step that it has seen, and a resumed run repeats some. So ours is a value too.
        run.define_metric("*", step_metric="step")
        self._first_free_step = run.step

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._run.log({"step": step, **values}, step=max(step, self._first_free_step))

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self.scalars(step, {tag: self._wandb.Image(_as_image(picture))})


class _Comet:
    def __init__(self, options: Json, job: Job, cleanup: ExitStack) -> None:
        key = options["experiment_key"] or os.environ.get("COMET_EXPERIMENT_KEY")
        comet = require("comet_ml", "comet")
        config = comet.ExperimentConfig()
        # It would upload the user's code unasked. Its own settings can still ask for that.
        config.log_code, config.log_git_patch = bool(config.log_code), bool(config.log_git_patch)
        self._experiment = comet.start(
            experiment_config=config,
            api_key=options["api_key"],
            project=options["project"],
            workspace=options["workspace"],
            experiment_key=key or job.state.layout[RUN_ID],
            mode=options["mode"] if key and not job.state.progress.iterations else "get_or_create",
            online=options["online"],
        )
        cleanup.callback(self._experiment.end)
        if options["experiment_name"]:
            self._experiment.set_name(options["experiment_name"])
        self._experiment.log_parameters(_description(job))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._experiment.log_metrics(dict(values), step=step)

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self._experiment.log_image(_as_image(picture), name=tag, step=step)


_OPENERS: dict[str, Callable[[Json, Job, ExitStack], Dashboard]] = {
    "tensorboard": lambda options, job, _: EventFile(_own_folder(options, job)),
    "csv_monitor": _CsvFiles,
    "wandb": _Wandb,
    "comet": _Comet,
}


def _folder(options: Json) -> Path:
    return user_path(options["output_path"]) / options["job_name"]


def _own_folder(options: Json, job: Job) -> Path:
    """Return the folder that the JSON names or, if another run has that, NAME-2 and so on."""
    run, folder, numbers = job.state.layout[RUN_ID], _folder(options).absolute(), count(2)
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        owner = folder.with_name(f".{folder.name}.run")
        # The runs of earlier releases left no such file.
        is_own = owner.read_text() == run if owner.exists() else job.state.progress.iterations
        if is_own or not [*folder.glob("*.csv"), *folder.glob("events.out.*")]:
            owner.write_text(run)
            return folder
        folder = Path(f"{_folder(options).absolute()}-{next(numbers)}")


def _description(job: Job) -> Json:
    return job.settings.as_json() | {"deepspeed": job.config.json}


def _as_image(picture: Tensor) -> Image:
    return to_pil_image(picture.detach().cpu().clamp(0, 1))
