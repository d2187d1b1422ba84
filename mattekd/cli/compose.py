"""`mattekd compose`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    about = "Make a test set for `evaluate` by putting foregrounds on backgrounds."
    flag = add("compose", about, _run).add_argument
    flag(
        "--foregrounds",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="Take the people from this folder. It holds fgr/ and pha/, or files with an alpha "
        "channel. If it has a test/ or valid/ folder, only that is used.",
    )
    flag(
        "--backgrounds",
        type=Path,
        nargs="+",
        required=True,
        metavar="FOLDER",
        help="Make one subset of the test set from each of these folders of pictures or videos.",
    )
    flag(
        "--output",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="Write the test set to this folder, which must be new or empty.",
    )
    for name, default, does in (
        ("--clips", 20, "Make this many clips for each folder of backgrounds."),
        ("--frames", 100, "Give each clip this many frames."),
        ("--seed", 0, "Make the random choices from this seed. The same seed gives the same set."),
    ):
        flag(name, type=int, default=default, metavar="N", help=f"{does} The default is {default}.")
    flag(
        "--size",
        type=int,
        nargs=2,
        metavar=("W", "H"),
        default=(512, 288),
        help="Give the frames this width and height, each 16 to 4096. The default is 512 288.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation.testset import compose

    options = {name: getattr(arguments, name) for name in ("clips", "frames", "size", "seed")}
    compose(arguments.foregrounds, arguments.backgrounds, arguments.output, **options)
    log.info("Wrote %s. compose.json there says how.", arguments.output)
