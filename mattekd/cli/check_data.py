"""`mattekd check-data`."""

import argparse
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError


def add_command(add: AddCommand) -> None:
    check = add("check-data", "Read the data that --prefix or other trainer flags name.", _run)
    check.add_argument(
        "--sheet", type=Path, default=Path("check-data.png"), help="Default: check-data.png."
    )
    check.add_argument("--sample", type=int, metavar="N", help="Read only N frames of each set.")


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.config.flags import parse_flags
    from mattekd.training.check_data import check_data

    if arguments.sample is not None and arguments.sample < 1:
        raise MattekdError("--sample must be at least 1.")
    *_, settings = parse_flags(arguments.trainer_flags).values()
    check_data(settings, arguments.sheet, arguments.sample)
