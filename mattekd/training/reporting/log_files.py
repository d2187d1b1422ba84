"""Log files that a full disk leaves whole, and that can be written again once it has room."""

import errno
import io
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

EVENTS = "events.out.tfevents"


class LogFile(NamedTuple):
    path: Path

    def write(self, entry: bytes) -> None:
        """Append the whole entry, or nothing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with io.FileIO(self.path, "a") as file:
            if (written := file.write(entry)) < len(entry):
                file.truncate(file.tell() - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class EventFile:
    """TensorBoard's. Not SummaryWriter, whose thread dies of a full disk and ends the run."""

    def __init__(self, folder: Path) -> None:
        name = f"{EVENTS}.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._records = RecordWriter(LogFile(folder / name))
        with suppress(OSError):  # The next entry reports it.
            self._event(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        each = [summary.scalar(tag, value).value[0] for tag, value in values.items()]
        self._event(step=step, summary=Summary(value=each))

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self._event(step=step, summary=summary.image(tag, picture, dataformats="CHW"))

    def _event(self, **content: object) -> None:
        self._records.write(Event(wall_time=time.time(), **content).SerializeToString())
