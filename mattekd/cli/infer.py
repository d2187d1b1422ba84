"""`mattekd infer`."""

import argparse
import logging

from mattekd.cli.command import DEVICE_HELP, MODEL_HELP, RATIO_HELP, AddCommand
from mattekd.errors import MattekdError, listing

log = logging.getLogger(__name__)


def add_command(add: AddCommand) -> None:
    about = "Matte a video, a folder of videos, a folder of frames, or photographs."
    flag = add("infer", about, _run).add_argument
    flag("--checkpoint", required=True, help=MODEL_HELP)
    flag(
        "--input-source",
        required=True,
        help="Matte this video, animation or picture, or all of them under this folder.",
    )
    flag(
        "--output-composition",
        help="Write the person on the new background to this file or folder. If no output is "
        "named, this one is written to the current folder as <input>_matted.",
    )
    flag("--output-alpha", help="Write the matte to this file or folder.")
    flag("--output-foreground", help="Write the foreground's colours to this file or folder.")
    flag(
        "--output-type",
        choices=("video", "png_sequence"),
        help="Write videos, or folders of PNG frames. By default each output's name decides.",
    )
    flag(
        "--output-video-mbps",
        type=float,
        help="Encode video at this many megabits a second. By default the bit rate varies, to "
        "keep a constant, high quality.",
    )
    flag(
        "--background",
        help="Put this colour, picture or video behind the person. By default the background is "
        "transparent where the format allows it (PNG, WebM, MOV), and green elsewhere.",
    )
    flag("--downsample-ratio", type=float, help=RATIO_HELP)
    flag(
        "--input-resize",
        type=int,
        nargs=2,
        metavar=("W", "H"),
        help="Resize every frame to this width and height before it is matted.",
    )
    flag(
        "--input-type",
        choices=("auto", "frames", "photos", "videos"),
        default="auto",
        help="Take only the pictures, as one clip for each folder or as unrelated photographs, or "
        "only the videos. By default all are taken, and the pictures' content decides.",
    )
    flag(
        "--frame-rate",
        default="30",
        help="Play a folder of frames at this rate, such as 25 or 24000/1001. The default is 30.",
    )
    flag(
        "--seq-chunk",
        type=int,
        default=1,
        help="Give the network this many frames at once. More keep a GPU busier. The default is 1.",
    )
    flag("--device", help=DEVICE_HELP)
    flag(
        "--precision",
        choices=("fp32", "fp16", "bf16"),
        default="fp32",
        help="Run a weights file's network in this precision. 16 bits are meant for a GPU. The "
        "default is fp32.",
    )
    flag(
        "--variant",
        help="Refuse the checkpoint unless it holds this architecture. By default any is taken.",
    )
    flag(
        "--keyframe",
        action="append",
        metavar="N=FILE",
        help="Use FILE as the matte of frame N, counted from 0, and correct the frames around it "
        "to match. Repeat the flag for more frames.",
    )
    flag(
        "--keyframe-reach",
        type=int,
        default=30,
        help="Carry each keyframe's correction this many frames each way. The default is 30.",
    )
    flag(
        "--fusion-checkpoint",
        help="Refine the carried corrections with this network, which --passes fusion trains.",
    )
    flag(
        "--num-workers",
        type=int,
        default=0,
        help="This flag is accepted for RobustVideoMatting's command lines, and has no effect. "
        "Decoding always has a thread of its own.",
    )
    flag("--disable-progress", dest="progress", action="store_false", help="Show no progress bar.")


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
    log.info("Wrote %s.", listing(written))
