"""The output folder of `mattekd distill`."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mattekd.dataset.sources.identity import file_id
from mattekd.dataset.sources.split import Record as SplitRecord
from mattekd.errors import MattekdError
from mattekd.media.index import list_files
from mattekd.storage import atomic
from mattekd.storage.checkpoint import checkpoints_in
from mattekd.storage.digests import digest_of_text
from mattekd.storage.outputs import check_outputs
from mattekd.training.checkpoints.run_folder import lock_folder
from mattekd.workflows.footage.options import DistillOptions

FORMAT_VERSION = 2
_KEPT = ("speedup", "megabytes", "seed", "precision")


class Record(BaseModel, validate_assignment=True):
    """distill.json: what lets a stopped run carry on."""

    version: int = FORMAT_VERSION
    order: dict[str, Any]
    """The options that a run must keep."""
    teacher_sha256: str
    seconds: float = 0
    """The time that has counted against --minutes."""
    contents: dict[str, str] = {}
    """The checksums of --footage and --backgrounds."""
    held_out: SplitRecord | None = None
    finished_minutes: float | None = None
    """The --minutes that student.pth was made with, unless more training has begun since."""


class Workspace:
    """The output folder, and the time that all runs in it have used."""

    def __init__(self, options: DistillOptions, teacher_sha256: str, started: float) -> None:
        self.folder, self._started, self._total = options.output, started, 60 * options.minutes
        self.weights, self.recipe = self.folder / "student.pth", self.folder / "recipe.yaml"
        self.export = self.weights.with_suffix(".bits" if options.is_binary else ".onnx")
        self.checkpoints = self.folder / "checkpoint"
        self._file = self.folder / "distill.json"
        contents = {name: _checksum(getattr(options, name)) for name in ("footage", "backgrounds")}
        self.record = Record(
            order=_identity(options), teacher_sha256=teacher_sha256, contents=contents
        )
        reports = self.folder / "report.html", self.folder / "report.json"
        results = [self.weights, self.export, *reports, self.recipe]
        written = {"--output": [*results, self._file]}
        check_outputs(written, {"--teacher": options.teacher}, writes_weights=True)
        self.carries_on = False
        """Whether the folder has the recipe of an earlier run with these options."""
        self.is_finished = False
        """Whether it has the student that the options ask for."""
        if self._file.exists():
            self._take_up(self._read_record())
        elif taken := [each for each in (*results, self.checkpoints) if each.exists()]:
            raise MattekdError(f"--output: {taken[0]} would be overwritten. Choose another folder.")
        self._used_before = self.record.seconds

    @property
    def seconds_left(self) -> float:
        return self._total - self._used_before - (time.time() - self._started)

    def open(self, cleanup: ExitStack) -> None:
        """Claim the folder. Until then nothing is written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock_folder(self.folder, cleanup)
        self.note_time()
        cleanup.callback(self.note_time)

    def keep_student(self, weights: Path, held_out: SplitRecord) -> None:
        atomic.write_file(self.weights, weights.read_bytes())
        self.record.finished_minutes, self.record.held_out = self._total / 60, held_out
        self.note_time()

    def note_time(self) -> None:
        self.record.seconds = round(self._total - self.seconds_left, 1)
        text = json.dumps(self.record.model_dump(), indent=1)
        atomic.write_file(self._file, f"{text}\n".encode())

    def _read_record(self) -> Record:
        try:
            earlier = Record.model_validate(json.loads(self._file.read_bytes()))
        except ValueError:
            raise MattekdError(
                f"--output: {self._file} is not from `mattekd distill`. Choose another folder."
            ) from None
        earlier.order.setdefault("megabytes", None)  # Version 1 has none.
        if earlier.version > FORMAT_VERSION:
            raise MattekdError(f"--output: {self._file} is from a later release of mattekd.")
        return earlier

    def _take_up(self, earlier: Record) -> None:
        """A run that ended before its first checkpoint left nothing to lose, and is replaced."""
        now, refusal = self.record, f"--output: {self.folder} holds a"
        if not (self.weights.exists() or checkpoints_in(self.checkpoints)):
            if (earlier.order, earlier.teacher_sha256) == (now.order, now.teacher_sha256):
                now.seconds, self.carries_on = earlier.seconds, self.recipe.exists()
            return
        changed = [
            name for name, own in now.contents.items() if earlier.contents.get(name, own) != own
        ]
        # A folder may have moved, or have other files. One that has done both is another folder.
        fixed = [*_KEPT, *(changed if earlier.contents else now.contents)]
        for name in fixed:
            if (old := earlier.order.get(name)) != now.order[name]:
                raise MattekdError(
                    f"{refusal} run with --{name} {old}, not {now.order[name]}. "
                    "Choose another folder."
                )
        if earlier.teacher_sha256 != now.teacher_sha256:
            raise MattekdError(
                f"{refusal} run with other weights as the --teacher. Choose another folder."
            )
        finished = earlier.finished_minutes if earlier.version > 1 else earlier.seconds / 60
        self.is_finished = self.weights.exists() and (finished or 0) >= self._total / 60
        if self.is_finished and changed:
            raise MattekdError(
                f"{refusal} finished student, and the files of --{changed[0]} have changed since. "
                f"Give more than --minutes {finished:g} to train it on them, or choose another "
                "folder."
            )
        if not self.is_finished and not checkpoints_in(self.checkpoints):
            raise MattekdError(
                f"{refusal} finished student whose checkpoints are gone, so it cannot be trained "
                f"further. Choose another folder, with --labels {self.folder / 'labels'}."
            )
        now.seconds, now.held_out = earlier.seconds, earlier.held_out
        self.carries_on = self.recipe.exists()
        now.finished_minutes = finished if self.is_finished else None


def _identity(options: DistillOptions) -> dict[str, Any]:
    paths = {name: getattr(options, name) for name in ("teacher", "footage", "backgrounds")}
    places = {name: path and str(path.resolve()) for name, path in paths.items()}
    return places | {name: getattr(options, name) for name in _KEPT}


def _checksum(folder: Path | None) -> str:
    """Of a folder's files. It is the same after a move."""
    if folder is None:
        return ""
    return digest_of_text(*sorted(file_id(folder / name) for name in list_files(folder)))
