"""`mattekd distill`."""

import argparse
import logging
import time
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.paths import user_path

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    about = "Make a faster network from a teacher and footage that has no labels."
    flag = add("distill", about, _run).add_argument
    flag(
        "--teacher",
        type=user_path,
        required=True,
        metavar="FILE",
        help="The weights of the float network that the student is made from.",
    )
    flag(
        "--footage",
        type=user_path,
        required=True,
        metavar="FOLDER",
        help="Videos and photographs of people, like those that the student will see.",
    )
    flag(
        "--backgrounds",
        type=user_path,
        metavar="FOLDER",
        help="Pictures and videos that show nobody, to paste the people on. By default they are "
        "pasted on other footage.",
    )
    flag(
        "--speedup",
        type=float,
        default=6,
        help="The student is this many times as fast as the teacher, in ONNX Runtime on one thread "
        "of this machine. The default is 6.",
    )
    flag(
        "--precision",
        choices=("fp32", "int8", "1bit"),
        default="fp32",
        help="With int8, the student trains with 8-bit roundings, and student.onnx is an 8-bit "
        "file. --speedup still counts the float file's time. With 1bit, the student is a "
        "binary network in student.bits, and may be faster than --speedup. The default is fp32.",
    )
    flag(
        "--minutes",
        type=float,
        default=60,
        help="The whole job takes about this long. Run it again with more to train on. The default "
        "is 60.",
    )
    flag(
        "--output",
        type=user_path,
        default=Path("student"),
        metavar="FOLDER",
        help="The student, its report and its recipe are written here. The default is student.",
    )
    flag(
        "--labels",
        type=user_path,
        metavar="FOLDER",
        help="Keep the teacher's mattes here, where other runs can reuse them. By default they are "
        "kept inside --output.",
    )
    flag("--seed", type=int, default=0, help="The seed of the training samples. The default is 0.")


def _run(arguments: argparse.Namespace) -> None:
    started = time.time()
    from mattekd.workflows.footage.order import Order

    order = Order(**{name: value for name, value in vars(arguments).items() if name != "run"})
    from mattekd.evaluation.comparison import summary
    from mattekd.workflows.footage.run import distill

    if (report := distill(order, started)) is None:
        log.info("Run the same command again to carry on.")
    else:
        log.info("\n%s\n\nOpen %s in a browser.", summary(report), order.output / "report.html")
