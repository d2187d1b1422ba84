"""Log files that a full disk cannot turn into the end of a run."""

import errno
import io
import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from mattekd.errors import first_line

log = logging.getLogger(__name__)

EVENTS = "events.out.tfevents"


class LogFile(io.FileIO):
    """Appends whole entries. One that the disk does not take is dropped, and training goes on."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "a")
        self._has_warned = False

    def write(self, entry: bytes) -> int:  # type: ignore[override]
        try:
            if (written := super().write(entry)) < len(entry):
                self.truncate(self.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "Cannot write %s: %s. Training goes on, and the log will have a gap.",
                    *(self.name, first_line(error)),
                )
            self._has_warned = True
        return len(entry)


class EventFile:
    """TensorBoard's. Not SummaryWriter, whose thread dies of a full disk and ends the run."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        name = f"{EVENTS}.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(cleanup.enter_context(LogFile(folder / name)))
        self._event(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._event(step=step, summary=summary.scalar(tag, value))

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self._event(step=step, summary=summary.image(tag, picture, dataformats="CHW"))

    def _event(self, **content: object) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
