"""Commands that run a network on files: infer, evaluate and compose."""

import argparse
import logging
from pathlib import Path

from mattekd.commands import AddCommand
from mattekd.errors import MattekdError, suggestion

log = logging.getLogger(__name__)

_MODEL = "Weights, an engine checkpoint, or an exported file."
_RATIO = "The scale at which the network sees the frames. By default, to a long side of 512."
_DEVICE = "By default cuda if there is one, else cpu."


def add_commands(add: AddCommand) -> None:
    flag = add("infer", "Matte a video, a folder of frames, or photographs.", _infer).add_argument
    flag("--checkpoint", required=True, help=_MODEL)
    flag("--input-source", required=True, help="A video, a picture, or a folder of pictures.")
    flag("--output-composition", help="With no output named, <input>_matted in this folder.")
    flag("--output-alpha", help="The matte.")
    flag("--output-foreground", help="The foreground's colours.")
    flag("--output-type", choices=("video", "png_sequence"), help="By default, by the name.")
    flag("--output-video-mbps", type=float, help="By default a constant, high quality.")
    flag(
        "--background",
        help="A colour, a picture or a video. By default real alpha where the format has it "
        "(PNG, WebM, MOV), and else green.",
    )
    flag("--downsample-ratio", type=float, help=_RATIO)
    flag("--input-resize", type=int, nargs=2, metavar=("W", "H"), help="Resize the input first.")
    flag("--input-type", choices=("auto", "frames", "photos"), default="auto", help="Of a folder.")
    flag("--frame-rate", default="30", help="Of a folder of frames. Default: 30.")
    flag("--seq-chunk", type=int, default=1, help="Frames at once; more help a GPU. Default: 1.")
    flag("--device", help=_DEVICE)
    flag("--variant", help="Checked against the file, from which it is recognised.")
    flag(
        "--keyframe",
        action="append",
        metavar="N=FILE",
        help="The right alpha of frame N, from 0, which corrects its neighbours. May be repeated.",
    )
    flag("--keyframe-reach", type=int, default=30, help="In frames, each way. Default: 30.")
    flag("--fusion-checkpoint", help="What --passes fusion trained, to carry corrections better.")
    flag("--disable-progress", dest="progress", action="store_false", help="Show no bar.")

    evaluate = add("evaluate", "Score predictions or models as the papers do.", _evaluate)
    flag, scored = evaluate.add_argument, evaluate.add_mutually_exclusive_group(required=True)
    scored.add_argument("--pred-dir", type=Path, help="<subset>/<clip>/{pha,fgr}/<frame>")
    scored.add_argument("--checkpoint", type=Path, nargs="+", action="extend", help=_MODEL)
    flag("--true-dir", type=Path, required=True, help="The same, and com/ for --checkpoint.")
    flag("--metrics", nargs="+", metavar="NAME", help="By default all seven.")
    flag("--json", type=Path, help="Write each metric's mean.")
    flag("--csv", type=Path, help="Write each clip's means.")
    flag("--worst", type=Path, metavar="PNG", help="Draw the worst frames.")
    flag("--downsample-ratio", type=float, help=_RATIO)
    flag("--device", help=_DEVICE)

    flag = add("compose", "Make a seeded test set for `evaluate`.", _compose).add_argument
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


def _infer(arguments: argparse.Namespace) -> None:
    from mattekd.inference import matte_video
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    keyframes: dict[int, str] = {}
    for text in arguments.keyframe or ():
        number, _, path = text.partition("=")
        if not (number.isdecimal() and path) or keyframes.setdefault(int(number), path) != path:
            raise MattekdError(f"--keyframe takes N=FILE, once for each N, not '{text}'.")
    options = {k: v for k, v in vars(arguments).items() if k not in ("run", "keyframe")}
    written = matte_video(**options, keyframes=keyframes)
    log.info("Wrote %s.", ", ".join(map(str, written)))


def _evaluate(arguments: argparse.Namespace) -> None:
    from mattekd.inference import benchmark, reports
    from mattekd.inference.loading import load_matter
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    metrics, ratio = (
        dict.fromkeys(arguments.metrics or benchmark.METRICS),
        arguments.downsample_ratio,
    )
    for name in metrics.keys() - benchmark.METRICS:
        known = ", ".join(benchmark.METRICS)
        raise MattekdError(
            f"--metrics: '{name}' is none of {known}.{suggestion(name, benchmark.METRICS)}"
        )
    if ratio is not None and not 0 < ratio <= 1:
        raise MattekdError("--downsample-ratio must be above 0 and at most 1.")
    matters = {
        str(path): load_matter(path, arguments.device) for path in arguments.checkpoint or ()
    }
    results = {
        name: benchmark.score_model(matter, arguments.true_dir, list(metrics), ratio)
        for name, matter in matters.items()
    }
    if arguments.pred_dir:
        results[str(arguments.pred_dir)] = benchmark.score_folder(
            arguments.pred_dir, arguments.true_dir, list(metrics)
        )
    log.info("%s", reports.table(results))
    for path, write in (
        (arguments.json, reports.write_json),
        (arguments.csv, reports.write_csv),
        (arguments.worst, reports.write_worst),
    ):
        if path is not None:
            write(path, results)


def _compose(arguments: argparse.Namespace) -> None:
    from mattekd.inference.testset import compose

    options = {name: getattr(arguments, name) for name in ("clips", "frames", "size", "seed")}
    compose(arguments.foregrounds, arguments.backgrounds, arguments.output, **options)
    log.info("Wrote %s. compose.json there says how.", arguments.output)
