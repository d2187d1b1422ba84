"""`mattekd demo`."""

import argparse
from pathlib import Path

from mattekd.cli.command import AddCommand


def add_command(add: AddCommand) -> None:
    demo = add("demo", "Generate data, train a teacher, distil it, and write a report.", _run)
    demo.add_argument(
        "--output",
        type=Path,
        default=Path("demo"),
        help="Everything is written to this folder. The default is demo.",
    )
    demo.add_argument(
        "--steps",
        type=int,
        default=200,
        help="Each of the two networks trains for this many iterations. The default is 200.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.workflows.demo import run_demo

    run_demo(arguments.output, arguments.steps)
