"""Messages on the terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

from tqdm import tqdm


def show_messages(rank: int = 0) -> None:
    """Print the package's messages on rank 0, so that a job says each thing once."""
    logger = logging.getLogger("mattekd")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)


def abort(message: str, rank: int | None = None) -> NoReturn:
    """Exit at once: an orderly shutdown would wait for ranks that may never answer."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError):
        where = "" if rank is None else f" (rank {rank})"
        os.write(2, f"mattekd: error{where}: {message}\n".encode(errors="backslashreplace"))
    os._exit(1)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Notice: " if record.levelno >= logging.WARNING else ""
        # A launcher that has died takes the pipe with it, and the run must still be saved.
        with suppress(OSError):
            tqdm.write(prefix + record.getMessage(), file=sys.stdout)
            sys.stdout.flush()
