"""What the user asks for, and the folder in which it is carried out."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from mattekd.errors import MattekdError
from mattekd.storage import atomic
from mattekd.storage.checkpoint import checkpoints_in
from mattekd.storage.outputs import check_outputs

FORMAT_VERSION = 1
_MOST_MINUTES = 60 * 24 * 30


@dataclass(frozen=True, kw_only=True)
class Order:
    teacher: Path
    footage: Path
    backgrounds: Path | None = None
    speedup: float
    minutes: float
    output: Path
    labels: Path | None = None
    seed: int = 0
    precision: Literal["fp32", "int8", "1bit"] = "fp32"

    def __post_init__(self) -> None:
        if not 1 < self.speedup < float("inf"):
            raise MattekdError(f"--speedup must be above 1, not {self.speedup:g}.")
        if not 0 < self.minutes <= _MOST_MINUTES:
            raise MattekdError(
                f"--minutes must be above 0 and at most {_MOST_MINUTES}, not {self.minutes:g}."
            )
        if self.seed < 0:
            raise MattekdError(f"--seed must be at least 0, not {self.seed}.")
        if not self.teacher.exists():
            raise MattekdError(f"--teacher: {self.teacher} does not exist.")
        for flag, folder in (("--footage", self.footage), ("--backgrounds", self.backgrounds)):
            if folder is not None and not folder.is_dir():
                raise MattekdError(f"{flag}: {folder} is not a folder.")

    @property
    def is_binary(self) -> bool:
        return self.precision == "1bit"

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same for a run to be carried on."""
        paths = {"teacher": self.teacher, "footage": self.footage, "backgrounds": self.backgrounds}
        places = {name: path and str(path.resolve()) for name, path in paths.items()}
        return places | {"speedup": self.speedup, "seed": self.seed, "precision": self.precision}


class Record(BaseModel):
    """distill.json: what lets a stopped run carry on."""

    version: int = FORMAT_VERSION
    order: dict[str, Any]
    teacher_sha256: str
    seconds: float = 0
    """The time that has counted against --minutes."""


class Workspace:
    """The output folder, and the time that all runs in it have used."""

    def __init__(self, order: Order, teacher_sha256: str, started: float) -> None:
        self.folder, self._started, self._total = order.output, started, 60 * order.minutes
        self.weights, self.recipe = self.folder / "student.pth", self.folder / "recipe.yaml"
        self.export = self.weights.with_suffix(".bits" if order.is_binary else ".onnx")
        self.checkpoints = self.folder / "checkpoint"
        self._file = self.folder / "distill.json"
        self._record = Record(order=order.identity(), teacher_sha256=teacher_sha256)
        reports = self.folder / "report.html", self.folder / "report.json"
        results = [self.weights, self.export, *reports, self.recipe]
        written = {"--output": [*results, self._file]}
        check_outputs(written, {"--teacher": order.teacher}, writes_weights=True)
        self.carries_on = False
        """Whether the folder has the recipe of an earlier run of this order."""
        if self._file.exists():
            self._take_up(self._read_record())
        elif taken := [each for each in (*results, self.checkpoints) if each.exists()]:
            raise MattekdError(f"--output: {taken[0]} would be overwritten. Choose another folder.")
        self._used_before = self._record.seconds

    @property
    def seconds_left(self) -> float:
        return self._total - self._used_before - (time.time() - self._started)

    def open(self, cleanup: ExitStack) -> None:
        """Claim the folder. Until then nothing is written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(FileLock(self.folder / ".lock", blocking=False))
        except Timeout:
            raise MattekdError(f"--output: another run is using {self.folder}.") from None
        self.note_time()
        cleanup.callback(self.note_time)

    def note_time(self) -> None:
        self._record.seconds = round(self._total - self.seconds_left, 1)
        text = json.dumps(self._record.model_dump(), indent=1)
        atomic.write_file(self._file, f"{text}\n".encode())

    def _read_record(self) -> Record:
        try:
            earlier = Record.model_validate(json.loads(self._file.read_bytes()))
        except ValueError:
            raise MattekdError(
                f"--output: {self._file} is not from `mattekd distill`. Choose another folder."
            ) from None
        if earlier.version > FORMAT_VERSION:
            raise MattekdError(f"--output: {self._file} is from a later release of mattekd.")
        return earlier

    def _take_up(self, earlier: Record) -> None:
        """A run that ended before its first checkpoint left nothing to lose, and is replaced."""
        changes = [
            f"--{name} {earlier.order.get(name)}, not {value}"
            for name, value in self._record.order.items()
            if earlier.order.get(name) != value
        ]
        if earlier.teacher_sha256 != self._record.teacher_sha256:
            changes.append("other weights as the --teacher")
        if not changes:
            self._record, self.carries_on = earlier, self.recipe.exists()
        elif self.weights.exists() or checkpoints_in(self.checkpoints):
            raise MattekdError(
                f"--output: {self.folder} holds a run with {changes[0]}. Choose another folder."
            )
