"""`mattekd compare`."""

import argparse
import logging
from pathlib import Path

from mattekd.cli.command import AddCommand
from mattekd.paths import user_path

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    about = "Find out whether each model beats the first one, run on smaller frames to be as fast."
    flag = add("compare", about, _run).add_argument
    flag(
        "models",
        nargs="+",
        metavar="MODEL",
        help="Each is a weights file, a training checkpoint or an exported file. The first is the "
        "one to beat, such as the teacher. MODEL@0.5 runs it with a downsample ratio of 0.5.",
    )
    flag(
        "--footage",
        type=user_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="Run the models on these videos and photographs, or on those in these folders. A "
        "folder of frames is a clip too. Leave it out if --true-dir holds the pictures.",
    )
    flag(
        "--true-dir",
        type=user_path,
        metavar="FOLDER",
        help="Score against these true mattes, which are named like the footage, or against a "
        "test set that `evaluate` takes. By default the first model's mattes count as true.",
    )
    flag(
        "--output",
        type=user_path,
        default=Path("report"),
        metavar="FOLDER",
        help="Write report.html and report.json into this folder. The default is report.",
    )
    flag(
        "--size",
        type=int,
        nargs=2,
        metavar=("W", "H"),
        help="Scale all footage to cover this width and height, and crop it. By default larger "
        "footage is shrunk to a long side of 512.",
    )
    for name, what in (
        ("frames", "N frames from all over a clip (100 by default)"),
        ("clips", "N clips (20 by default)"),
        ("photos", "N photographs (100 by default)"),
    ):
        flag(f"--max-{name}", type=int, metavar="N", help=f"Score at most {what}. 0 scores all.")
    flag(
        "--input-type",
        choices=("auto", "frames", "photos"),
        default="auto",
        help="Take each folder of pictures as the frames of one clip, or as unrelated "
        "photographs. By default its files decide.",
    )


def _run(arguments: argparse.Namespace) -> None:
    from mattekd.evaluation.comparison import Limits, compare, summary
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    given = {
        "frames": arguments.max_frames,
        "clips": arguments.max_clips,
        "photographs": arguments.max_photos,
        "size": arguments.size and tuple(arguments.size),
    }
    report = compare(
        arguments.models,
        arguments.footage,
        arguments.output,
        true_dir=arguments.true_dir,
        limits=Limits(**{name: value for name, value in given.items() if value is not None}),
        input_type=arguments.input_type,
    )
    log.info("\n%s\n\nOpen %s in a browser.", summary(report), arguments.output / "report.html")
