"""The checkpoint folder: who writes to it, what goes in, and what becomes of older files."""

import errno
import fcntl
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from mattekd.config.settings import Settings, flag
from mattekd.errors import MattekdError
from mattekd.storage import atomic, zero_to_fp32
from mattekd.storage.checkpoint import (
    Checkpoint,
    checkpoints_in,
    checksum_of,
    step_of,
    update_state,
    write_checkpoint,
)
from mattekd.storage.outputs import check_distinct, check_folder, check_replaceable
from mattekd.storage.runs import RUN_FILE, Result, read_record, write_record
from mattekd.storage.weights import read_adapters, read_weights
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.checkpoints.state import WATCHED_SCORES, RunState
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.tasks import task_of

log = logging.getLogger(__name__)

STOP_FILE = "STOP"
_VALIDATION = ("best", "best_checksums", "scores", "validation_due")
_READ_AGAIN = ("teacher_checkpoint", "backbone_weights")


def check_folders(settings: Settings, writes_logs: bool) -> None:
    """Find, for a dry run and a later stage too, what would stop a run from writing."""
    check_folder("--checkpoint-dir", settings.checkpoint_dir)
    if writes_logs:
        check_folder("--log-dir", settings.log_dir)
    _protect_teachers(settings)


def _protect_teachers(settings: Settings) -> None:
    """Refuse weights that every start reads again, where the run would replace or remove them."""
    folder, task = settings.checkpoint_dir, task_of(settings)
    written = [folder, *(folder / name for name in task.output_files)]
    for checkpoint in checkpoints_in(folder):
        written += [checkpoint, *checkpoint.iterdir()]
    if task.trains_network:
        epochs = range(settings.epoch_start, settings.epoch_end)
        written += [file for file in folder.glob("epoch-*.pth") if _epoch_of(file) in epochs]
        written += [folder / f"best-{score}.pth" for score in WATCHED_SCORES]
    inputs = {flag(name): getattr(settings, name) for name in _READ_AGAIN}
    teachers = {name: path for name, path in inputs.items() if isinstance(path, Path)}
    extras = {"--extra-teachers": list((settings.extra_teachers or {}).values())}
    for path in written:
        check_distinct({"--checkpoint-dir": path}, {**teachers, **extras})


def lock_folder(folder: Path, cleanup: ExitStack) -> None:
    file = cleanup.enter_context((folder / ".lock").open("w"))
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Other errors mean that the file system has no locks.
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise MattekdError(f"Another running job writes to {folder}.") from error


def _epoch_of(file: Path) -> int:
    match = re.match(r"epoch-(\d+)\.", file.name)
    return int(match[1]) if match else -1


class RunFolder:
    """One rank writes a complete copy to each distinct folder, so nodes need not share a disk."""

    def __init__(
        self, settings: Settings, cluster: Cluster, resumed: Resumed | None, cleanup: ExitStack
    ) -> None:
        self.path = settings.checkpoint_dir
        self.stop_file = self.path / STOP_FILE
        self._cluster, self._settings, self._task = cluster, settings, task_of(settings)
        self._resumed_in = resumed.folder.parent if resumed else None
        self._writes = self._elect()
        self._latest: Path | None = None
        self._outdated: list[Path] = []  # What this run would replace, and is not its own past.
        with cluster.together(f"opening {self.path}"):
            if self._writes:
                lock_folder(self.path, cleanup)
                read_record(self.path / RUN_FILE)  # Refuses a file of that name that is not ours.
                atomic.sweep(self.path)
                epoch = resumed.state.progress.epoch if resumed else settings.epoch_start
                for file in self._plain_files_from(epoch) if epoch < settings.epoch_end else ():
                    check_replaceable("--checkpoint-dir", file)
                if resumed is not None and resumed.folder.resolve().parent == self.path.resolve():
                    self._take_up(resumed)
                else:
                    self._take_over(settings, epoch)

    def save(self, checkpoint: Checkpoint, step: int, epoch: int) -> None:
        """Write `epoch-N.pth` and an engine checkpoint, then drop the oldest ones."""
        settings = self._settings
        with self._cluster.together("saving a checkpoint"):
            if self._writes:
                self._set_outdated_aside()
                # Plain weights first: a resume will not come back to write them.
                self._task.write(self.path, f"epoch-{epoch}", checkpoint)
                self._latest = write_checkpoint(self.path, step, checkpoint)
                script = Path(zero_to_fp32.__file__)
                if self._task.trains_network and not os.path.lexists(self.path / script.name):
                    atomic.write_file(self.path / script.name, script.read_bytes())
        with self._cluster.together("removing old checkpoints"):
            if self._writes:
                for old in checkpoints_in(self.path)[: -settings.keep_checkpoints]:
                    atomic.remove_folder(old)
                old_epochs = range(
                    settings.epoch_start, epoch + 1 - (settings.keep_epochs or epoch + 1)
                )
                for file in self.path.glob("epoch-*"):
                    if _epoch_of(file) in old_epochs:
                        file.unlink()

    def save_scores(self, checkpoint: Checkpoint, improved: Iterable[str], step: int) -> None:
        """Write `best-<score>.pth`, and note in this step's checkpoint that it is validated."""
        with self._cluster.together("saving the best weights"):
            if self._writes:
                self._set_outdated_aside()
                for score in improved:
                    self._task.write(self.path, f"best-{score}", checkpoint)
                if self._latest is not None and step_of(self._latest) == step:
                    # Only these: a resumed run's new settings have not made these weights.
                    update_state(self._latest, {key: checkpoint.state[key] for key in _VALIDATION})

    def best_weights(self, name: str) -> Checkpoint | None:
        """Return the resumed run's `best-<name>.pth`, from the first node that has it."""

        def read() -> Checkpoint | None:
            if self._resumed_in is not None:
                file = self._resumed_in / f"best-{name}.pth"
                with suppress(MattekdError):  # One that is missing or damaged is the best no more.
                    return Checkpoint(read_weights(file), read_adapters(file), {}, {})
            return None

        return self._cluster.first_found("reading the best weights", read)

    def keep_best(self, name: str, best: Checkpoint) -> None:
        """Give the best weights to a node or a folder that the run has moved to."""
        file = self.path / f"best-{name}.pth"
        with self._cluster.together("saving the best weights"):
            if self._writes and (file in self._outdated or not file.exists()):
                self._set_outdated_aside()
                self._task.write(self.path, file.stem, best)

    def record_result(self, state: RunState, file: Path) -> None:
        """Note that the run is finished, in a file that outlives its checkpoints."""
        with self._cluster.together("recording the result"):
            if self._latest is not None and file.exists():
                result = Result(file, checksum_of(self._latest), state.to_json())
                write_record(self._task.record_file(self._settings), result)

    def remove_stop_file(self) -> None:
        if self._writes:
            self.stop_file.unlink(missing_ok=True)

    def _elect(self) -> bool:
        """Of the nodes that see the same folder, the one that makes a claim in it first writes."""
        claim = self.path / f".claim-{self._cluster.broadcast(uuid.uuid4().hex)}"
        elected = False
        for turn in (self._cluster.rank == 0, self._cluster.leads_node):
            with self._cluster.together("creating --checkpoint-dir"):
                if turn:
                    self.path.mkdir(parents=True, exist_ok=True)
                    with suppress(FileExistsError):
                        claim.mkdir()
                        elected = True
        if elected:
            claim.rmdir()
        return elected

    def _take_up(self, resumed: Resumed) -> None:
        """Carry on from a checkpoint of this folder's own run."""
        progress = resumed.state.progress
        first_outdated = progress.step + 1 if resumed.on_this_node else progress.step
        later = [c for c in checkpoints_in(self.path) if (step_of(c) or 0) >= first_outdated]
        result = read_record(self.path / RUN_FILE)
        if later or (result and result.state["progress"]["step"] > progress.step):
            # The best weights stay: they are scored again, and only better ones replace them.
            plain = self._plain_files_from(progress.epoch)
            self._outdated = [*later, *(f for f in plain if not f.name.startswith("best-"))]
        self._latest = resumed.folder
        if not resumed.on_this_node:  # The next stage, or the next resume, will look for it here.
            self._set_outdated_aside()
            self._latest = write_checkpoint(self.path, progress.step, resumed.checkpoint)

    def _take_over(self, settings: Settings, epoch: int) -> None:
        """Begin in a folder whose files, if it has any, are another run's."""
        self._outdated = [*checkpoints_in(self.path), *self._plain_files_from(epoch)]
        if self._outdated and settings.resume is None and settings.checkpoint is None:
            raise MattekdError(
                f"{self.path} holds an earlier run. Carry it on with --resume auto, or choose "
                "another --checkpoint-dir or a --run-name."
            )

    def _plain_files_from(self, epoch: int) -> list[Path]:
        """Return the plain files that training from this epoch on would replace."""
        epochs = [file for file in self.path.iterdir() if _epoch_of(file) >= epoch]
        patterns = (*(f"best-{score}*" for score in WATCHED_SCORES), *self._task.output_files)
        files = epochs + [file for pattern in patterns for file in self.path.glob(pattern)]
        return files + list(self.path.glob(RUN_FILE)) if files else []

    def _set_outdated_aside(self) -> None:
        # Not before the first save: a job that is restarted until then still needs them in place.
        if self._outdated:
            archive, start = atomic.new_archive(self.path), self._settings.checkpoint
            for file in self._outdated:
                if isinstance(start, Path) and start.is_file() and file.samefile(start):
                    shutil.copy2(file, archive)  # A restart before the first checkpoint reads it.
                else:
                    file.rename(archive / file.name)
            log.warning("Files of an earlier run that this one replaces are kept in %s.", archive)
            self._outdated = []
        if not (self.path / RUN_FILE).exists():
            write_record(self.path / RUN_FILE, None)
