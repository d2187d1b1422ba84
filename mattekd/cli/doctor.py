"""`mattekd doctor`."""

import argparse
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError


def add_command(add: AddCommand) -> None:
    about = "Check that this machine, or all that a launcher starts it on, can train."
    flag = add("doctor", about, _run).add_argument
    flag(
        "--output",
        type=Path,
        default=Path("doctor.txt"),
        help="Write the report to this file. The default is doctor.txt.",
    )
    flag(
        "--compile",
        action="store_true",
        help="Also time the training with --compile. Compiling takes several minutes.",
    )
    flag(
        "--distributed-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="Fail when a rank has made no progress for this long. The default is 120.",
    )


def _run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.distributed_timeout <= 86400:
        raise MattekdError("--distributed-timeout must be above 0, and at most 86400.")
    from mattekd.workflows.doctor.run import examine

    examine(arguments.output, arguments.distributed_timeout, arguments.compile)
