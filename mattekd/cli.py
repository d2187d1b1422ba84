"""The `mattekd` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from mattekd import __version__
from mattekd.commands import Run, matting, models
from mattekd.console import show_messages
from mattekd.errors import MattekdError


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["train"]:
        from mattekd.training.command import main as train

        train(argv[1:])
        return
    if argv[:1] == ["check-data"]:
        arguments, unknown = _parser().parse_known_args(argv)
        arguments.trainer_flags = unknown
    else:
        arguments = _parser().parse_args(argv)
    show_messages()
    try:
        arguments.run(arguments)
    except MattekdError as error:
        sys.exit(f"mattekd: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mattekd", description="Train and distil small video matting networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mattekd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, about: str, run: Run | None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=run)
        return command

    demo = add("demo", "Generate data, train a teacher, and distil a binary student.", _demo)
    demo.add_argument("--output", type=Path, default=Path("demo"), help="Default: demo.")
    demo.add_argument("--steps", type=int, default=200, help="Iterations each. Default: 200.")
    check = add(
        "check-data", "Read the data that --prefix or other trainer flags name.", _check_data
    )
    check.add_argument(
        "--sheet", type=Path, default=Path("check-data.png"), help="Default: check-data.png."
    )
    check.add_argument("--sample", type=int, metavar="N", help="Read only N frames of each set.")
    add("train", "Train in one process. Takes the flags of train_ds.py.", None)
    matting.add_commands(add)
    models.add_commands(add)
    return parser


def _check_data(arguments: argparse.Namespace) -> None:
    from mattekd.training.check_data import check_data
    from mattekd.training.flags import parse_flags

    if arguments.sample is not None and arguments.sample < 1:
        raise MattekdError("--sample must be at least 1.")
    *_, settings = parse_flags(arguments.trainer_flags).values()
    check_data(settings, arguments.sheet, arguments.sample)


def _demo(arguments: argparse.Namespace) -> None:
    from mattekd.demo import run_demo

    run_demo(arguments.output, arguments.steps)
