"""Messages on the terminal."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from tqdm import tqdm

# These speak of one node's disk, which rank 0 may not see.
_LOCAL = (
    "mattekd.storage",
    "mattekd.dataset.loader",
    "mattekd.training.checkpoints.run_folder",
    "mattekd.training.distributed.watchdog",
)


def show_messages(rank: int = 0) -> None:
    """Print the package's messages on rank 0, so that a job says each thing once."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A node may have an ASCII locale.
    logger = logging.getLogger("mattekd")
    logger.handlers, logger.propagate = [_Handler()], False
    _set_levels(rank, logging.INFO)


@contextmanager
def showing_messages(rank: int) -> Iterator[None]:
    """Print them during the block, unless the calling program has set logging up itself."""
    logger = logging.getLogger("mattekd")
    if logger.hasHandlers():
        yield
        return
    levels = {name: logging.getLogger(name).level for name in ("mattekd", *_LOCAL)}
    logger.addHandler(handler := _Handler())
    _set_levels(rank, logger.level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def _set_levels(rank: int, level: int) -> None:
    logging.getLogger("mattekd").setLevel(level if rank == 0 else max(level, logging.ERROR))
    for name in _LOCAL:
        logging.getLogger(name).setLevel(level if rank == 0 else max(level, logging.WARNING))


@contextmanager
def notices_last() -> Iterator[None]:
    """Hold the block's notices back until it ends, so that they do not scroll away."""
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            held.append(record)
        return record.levelno != logging.WARNING

    handlers = [h for h in logging.getLogger("mattekd").handlers if isinstance(h, _Handler)]
    for handler in handlers:
        handler.addFilter(passes)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(passes)
            for record in held:
                handler.handle(record)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop the block's messages and notices."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(disabled)


def abort(message: str, rank: int | None = None) -> NoReturn:
    """Exit at once: an orderly shutdown would wait for ranks that may never answer."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError):
        where = "" if rank is None else f" (rank {rank})"
        os.write(2, f"mattekd: error{where}: {message}\n".encode(errors="backslashreplace"))
    os._exit(1)


class ProgressBar(tqdm):
    """A bar that outlives its pipe, as messages do, and does not flood a log file."""

    def __init__(self, done: int, total: int | None, disable: bool) -> None:
        seconds = 0.1 if sys.stderr.isatty() else 10
        super().__init__(
            initial=done, total=total, disable=disable, mininterval=seconds, dynamic_ncols=True
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        with suppress(OSError):
            super().display(msg, pos)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Notice: " if record.levelno >= logging.WARNING else ""
        # A launcher that has died takes the pipe with it, and the run must still be saved.
        with suppress(OSError):
            tqdm.write(prefix + record.getMessage(), file=sys.stdout)
            sys.stdout.flush()
