"""`mattekd taps`."""

import argparse
import logging

from mattekd.cli.command import AddCommand

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    taps = add("taps", "List the places in a network that distillation can read.", _run)
    taps.add_argument("network", help="A variant's name, a weights file, or a DINOv2.")
    taps.add_argument("pattern", nargs="?", default="**", help="As in a term's taps.")
    taps.add_argument("--resolution", type=int, default=512, help="Of the frame. Default: 512.")


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.distill.listing import list_taps

    log.info("%s", list_taps(arguments.network, arguments.pattern, arguments.resolution))
