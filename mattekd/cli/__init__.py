"""The `mattekd` command.

A command's module has `Options`, a section that describes its flags, and `run`. That imports what
it needs only when it is called, so that --help answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise

from mattekd import __version__
from mattekd.config.arguments import add_flags, add_plugin_flag
from mattekd.console import show_messages
from mattekd.errors import MattekdError
from mattekd.exiting import one_line_failures
from mattekd.registry import load_plugins

_COMMANDS = (
    *("distill", "demo", "doctor", "check-data", "infer", "evaluate", "compare"),
    *("compose", "convert", "export", "fetch", "taps"),
)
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
    parser, more = _parser(argv), []
    if argv[:1] == ["check-data"]:
        arguments, trainer_flags = parser.parse_known_args(argv)
        more.append(trainer_flags)
    else:
        arguments = parser.parse_args(argv)
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    command = given.pop("command")
    show_messages()
    load_plugins(given.pop("plugin", ()))
    command.run(command.Options(**given), *more)


def _refuse_empty_words(argv: Sequence[str]) -> None:
    """A shell variable that is not set gives an empty path, which would mean the current folder."""
    for before, word in pairwise(argv):
        if not word:
            raise MattekdError(f"The argument after {before} is empty.")
        if word.startswith("--") and word.partition("=")[1:] == ("=", ""):
            raise MattekdError(f"{word[:-1]} is empty.")


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mattekd", description="Train and distil small video matting networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"mattekd {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="Train in one process, with the flags of train_ds.py.")
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        about = module.Options.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(command=module)
        if name in argv[:1]:  # Reading a section's help from its source takes a while.
            add_flags(command, module.Options)
        if name in _LOAD_WEIGHTS:
            add_plugin_flag(command)
    return parser
