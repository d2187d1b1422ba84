"""`mattekd check-data`."""

import argparse
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.errors import MattekdError
from mattekd.storage.outputs import check_ours, check_replaceable

_NAMING_A_RUN = ("--config", "--stages", "--dataset", "--passes")


def add_command(add: AddCommand) -> None:
    about = "Read the data of a run before it starts. Give it the run's flags, such as --prefix."
    flag = add("check-data", about, _run).add_argument
    flag(
        "--sheet",
        type=Path,
        metavar="PNG",
        help="Draw augmented samples of each set, beside their labels, in this picture. The "
        "default is check-data.png.",
    )
    flag(
        "--sample",
        type=int,
        metavar="N",
        help="Read only this many frames from all over each set. By default every frame is read.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.config.flags import parse_flags
    from mattekd.training.checks.data import check_data

    if arguments.sample is not None and arguments.sample < 1:
        raise MattekdError("--sample must be at least 1.")
    if arguments.sheet is None:
        arguments.sheet = Path("check-data.png")
        check_replaceable("--sheet", arguments.sheet)
        check_ours("--sheet", [arguments.sheet])
    stages = parse_flags(arguments.trainer_flags)
    survey = not any(word.partition("=")[0] in _NAMING_A_RUN for word in arguments.trainer_flags)
    check_data(stages, arguments.sheet, arguments.sample, survey)
