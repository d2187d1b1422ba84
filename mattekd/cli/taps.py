"""`mattekd taps`."""

import argparse
import logging

from mattekd.cli.command import AddCommand

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    flag = add(
        "taps", "List a network's taps: the outputs that distillation can read.", _run
    ).add_argument
    flag("network", help="Give a --model-variant, a weights file, or the name of a DINOv2.")
    flag(
        "pattern",
        nargs="?",
        default="**",
        help="Only taps whose names match this pattern are listed. * stands for one part of a "
        "dotted name, and ** for any number of parts. By default all are listed.",
    )
    flag(
        "--resolution",
        type=int,
        default=512,
        help="Shapes are given for a square frame with sides of this length. The default is 512.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.distill.listing import list_taps

    log.info("%s", list_taps(arguments.network, arguments.pattern, arguments.resolution))
