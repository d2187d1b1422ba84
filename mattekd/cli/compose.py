"""`mattekd compose`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    flag = add("compose", "Make a seeded test set for `evaluate`.", _run).add_argument
    flag("--foregrounds", type=Path, required=True, help="fgr/ and pha/, or files with alpha.")
    flag("--backgrounds", type=Path, nargs="+", required=True, help="A subset is made of each.")
    flag("--output", type=Path, required=True, help="A new folder.")
    flag("--clips", type=int, default=20, help="For each subset. Default: 20.")
    flag("--frames", type=int, default=100, help="For each clip. Default: 100.")
    flag(
        "--size",
        type=int,
        nargs=2,
        metavar=("W", "H"),
        default=(512, 288),
        help="Default: 512 288.",
    )
    flag("--seed", type=int, default=0, help="Default: 0.")


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation.testset import compose

    options = {name: getattr(arguments, name) for name in ("clips", "frames", "size", "seed")}
    compose(arguments.foregrounds, arguments.backgrounds, arguments.output, **options)
    log.info("Wrote %s. compose.json there says how.", arguments.output)
