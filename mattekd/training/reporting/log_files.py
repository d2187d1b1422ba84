"""Log files that a full disk cannot turn into the end of a run."""

import errno
import io
import logging
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from mattekd.errors import first_line

log = logging.getLogger(__name__)

EVENTS = "events.out.tfevents"


class LogFile:
    """Appends whole entries. One that the disk does not take is dropped, and training goes on."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_warned = path, False

    def write(self, entry: bytes) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with io.FileIO(self._path, "a") as file:
                if (written := file.write(entry)) < len(entry):
                    file.truncate(file.tell() - written)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "Cannot write %s: %s. Training goes on, and the log will have a gap.",
                    *(self._path, first_line(error)),
                )
            self._has_warned = True


class EventFile:
    """TensorBoard's. Not SummaryWriter, whose thread dies of a full disk and ends the run."""

    def __init__(self, folder: Path) -> None:
        name = f"{EVENTS}.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(LogFile(folder / name))
        self._event(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        each = [summary.scalar(tag, value).value[0] for tag, value in values.items()]
        self._event(step=step, summary=Summary(value=each))

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self._event(step=step, summary=summary.image(tag, picture, dataformats="CHW"))

    def _event(self, **content: object) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
