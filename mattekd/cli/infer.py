"""`mattekd infer`."""

import argparse
import logging

from mattekd.cli.command import DEVICE_HELP, MODEL_HELP, RATIO_HELP, AddCommand
from mattekd.errors import MattekdError

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    flag = add("infer", "Matte a video, a folder of frames, or photographs.", _run).add_argument
    flag("--checkpoint", required=True, help=MODEL_HELP)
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
    flag("--downsample-ratio", type=float, help=RATIO_HELP)
    flag("--input-resize", type=int, nargs=2, metavar=("W", "H"), help="Resize the input first.")
    flag("--input-type", choices=("auto", "frames", "photos"), default="auto", help="Of a folder.")
    flag("--frame-rate", default="30", help="Of a folder of frames. Default: 30.")
    flag("--seq-chunk", type=int, default=1, help="Frames at once; more help a GPU. Default: 1.")
    flag("--device", help=DEVICE_HELP)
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


def _run(arguments: argparse.Namespace) -> None:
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
