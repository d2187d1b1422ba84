"""The `mattekd` command."""

import argparse
import sys
from collections.abc import Sequence
from itertools import pairwise

from mattekd import __version__
from mattekd.cli import (
    check_data,
    compare,
    compose,
    convert,
    demo,
    distill,
    doctor,
    evaluate,
    export,
    fetch,
    infer,
    taps,
)
from mattekd.cli.command import Run
from mattekd.console import show_messages
from mattekd.errors import MattekdError
from mattekd.exiting import one_line_failures
from mattekd.registry import load_plugins

_LOAD_WEIGHTS = ("distill", "infer", "evaluate", "compare", "convert", "export", "taps")


@one_line_failures()
def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0].startswith("--local_rank="):  # `deepspeed --module` puts it first.
        del argv[0]
    if argv[:1] == ["train"]:
        from mattekd.training.command import main as train

        train(argv[1:])
        return
    _refuse_empty_words(argv)
    if argv[:1] == ["check-data"]:
        arguments, unknown = _parser().parse_known_args(argv)
        arguments.trainer_flags = unknown
    else:
        arguments = _parser().parse_args(argv)
    show_messages()
    load_plugins(vars(arguments).pop("plugin", None) or ())
    arguments.run(arguments)


def _refuse_empty_words(argv: Sequence[str]) -> None:
    """A shell variable that is not set gives an empty path, which would mean the current folder."""
    for before, word in pairwise(argv):
        if not word:
            raise MattekdError(f"The argument after {before} is empty.")
        if word.startswith("--") and word.partition("=")[1:] == ("=", ""):
            raise MattekdError(f"{word[:-1]} is empty.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mattekd", description="Train and distil small video matting networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mattekd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, about: str, run: Run | None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=run)
        if name in _LOAD_WEIGHTS:
            command.add_argument(
                "--plugin",
                action="append",
                metavar="FILE.py",
                help="Run this Python file first, for the architecture that it registers.",
            )
        return command

    for module in (distill, demo, doctor, check_data):
        module.add_command(add)
    add("train", "Train in one process, with the flags of train_ds.py.", None)
    for module in (infer, evaluate, compare, compose, convert, export, fetch, taps):
        module.add_command(add)
    return parser
