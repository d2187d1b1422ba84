"""The checkpoint folder: who writes to it, what goes in, and what becomes of older files."""

import errno
import fcntl
import logging
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from mattekd.config.settings import Settings, flag
from mattekd.errors import MattekdError
from mattekd.storage import atomic
from mattekd.storage.checkpoint import (
    Checkpoint,
    checkpoints_in,
    step_of,
    update_state,
    write_checkpoint,
)
from mattekd.storage.outputs import check_distinct, check_folder, check_replaceable
from mattekd.training.checkpoints.resume import Resumed
from mattekd.training.checkpoints.state import WATCHED_SCORES
from mattekd.training.distributed.cluster import Cluster
from mattekd.training.tasks import task_of

log = logging.getLogger(__name__)

STOP_FILE = "STOP"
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
        self._cluster, self._keep = cluster, settings.keep_checkpoints
        self._task = task_of(settings)
        self._writes = self._elect()
        self._latest: Path | None = None
        self._strangers: list[Path] = []  # What this run would replace, and is not its own past.
        with cluster.together(f"opening {self.path}"):
            if self._writes:
                self._lock(cleanup)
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
        with self._cluster.together("saving a checkpoint"):
            if self._writes:
                self._set_strangers_aside()
                # Plain weights first: a resume will not come back to write them.
                self._task.write(self.path, f"epoch-{epoch}", checkpoint)
                self._latest = write_checkpoint(self.path, step, checkpoint)
        with self._cluster.together("removing old checkpoints"):
            if self._writes:
                for old in checkpoints_in(self.path)[: -self._keep]:
                    atomic.remove_folder(old)

    def save_scores(self, checkpoint: Checkpoint, improved: Iterable[str], step: int) -> None:
        """Write `best-<score>.pth`, and note in this step's checkpoint that it is validated."""
        with self._cluster.together("saving the best weights"):
            if self._writes:
                self._set_strangers_aside()
                for score in improved:
                    self._task.write(self.path, f"best-{score}", checkpoint)
                if self._latest is not None and step_of(self._latest) == step:
                    update_state(self._latest, checkpoint.state)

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

    def _lock(self, cleanup: ExitStack) -> None:
        file = cleanup.enter_context((self.path / ".lock").open("w"))
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Other errors mean that the file system has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise MattekdError(f"Another running job writes to {self.path}.") from error

    def _take_up(self, resumed: Resumed) -> None:
        """Carry on from a checkpoint of this folder's own run."""
        progress = resumed.state.progress
        first_stranger = progress.step + 1 if resumed.on_this_node else progress.step
        if later := [c for c in checkpoints_in(self.path) if (step_of(c) or 0) >= first_stranger]:
            self._strangers = [*later, *self._plain_files_from(progress.epoch)]
        self._latest = resumed.folder
        if not resumed.on_this_node:  # The next stage, or the next resume, will look for it here.
            self._set_strangers_aside()
            self._latest = write_checkpoint(self.path, progress.step, resumed.checkpoint)

    def _take_over(self, settings: Settings, epoch: int) -> None:
        """Begin in a folder whose files, if it has any, are another run's."""
        self._strangers = [*checkpoints_in(self.path), *self._plain_files_from(epoch)]
        if self._strangers and settings.resume is None and settings.checkpoint is None:
            raise MattekdError(
                f"{self.path} holds an earlier run. Carry it on with --resume auto, or choose "
                "another --checkpoint-dir or a --run-name."
            )

    def _plain_files_from(self, epoch: int) -> list[Path]:
        """Return the plain files that training from this epoch on would replace."""
        epochs = [file for file in self.path.iterdir() if _epoch_of(file) >= epoch]
        patterns = (*(f"best-{score}*" for score in WATCHED_SCORES), *self._task.output_files)
        return epochs + [file for pattern in patterns for file in self.path.glob(pattern)]

    def _set_strangers_aside(self) -> None:
        # Not before the first save: a job that is restarted until then still needs them in place.
        if not self._strangers:
            return
        archive = atomic.new_archive(self.path)
        for stranger in self._strangers:
            if stranger.is_dir():
                stranger.rename(archive / stranger.name)
            else:  # It stays until it is replaced, for the scripts that point at it.
                shutil.copy2(stranger, archive)
        log.warning("Files of an earlier run that this one replaces are kept in %s.", archive)
        self._strangers = []
