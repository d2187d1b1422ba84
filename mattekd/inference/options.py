"""The flags of `mattekd infer`, which are also the arguments of `matte_video`."""

from dataclasses import field
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mattekd.config.sections import Section
from mattekd.config.values import Share, Size, Text, UserPath, Whole, argument
from mattekd.errors import MattekdError

Ratio = Annotated[
    Share | None,
    Field(
        description="The network sees each frame shrunk by this factor, and its matte is refined "
        "to full size. By default larger frames are shrunk to the network's own --frame-size, or "
        "else to a long side of 512."
    ),
]
Device = Annotated[
    Text | None,
    Field(
        description="Run on this device, such as cpu or cuda:1. By default a GPU is used if there "
        "is one."
    ),
]


def _numbered(given: Any) -> Any:
    """Read the words of --keyframe."""
    if not isinstance(given, list):
        return given
    files: dict[int, str] = {}
    for text in given:
        number, _, path = str(text).partition("=")
        if not (number.isdecimal() and path) or files.setdefault(int(number), path) != path:
            raise MattekdError(f"--keyframe takes N=FILE, once for each N, not '{text}'.")
    return files


class InferOptions(Section):
    """Matte a video, a folder of videos, a folder of frames, or photographs."""

    checkpoint: UserPath = field(kw_only=False)
    """Run this network: a weights file, a training checkpoint or an exported file."""
    input_source: UserPath = field(kw_only=False)
    """Matte this video, animation or picture, or all of them under this folder."""
    output_composition: UserPath | None = None
    """Write the person on the new background to this file or folder. If no output is named, this
    one is written to the current folder as <input>_matted."""
    output_alpha: UserPath | None = None
    """Write the matte to this file or folder."""
    output_foreground: UserPath | None = None
    """Write the foreground's colours to this file or folder."""
    output_type: Literal["video", "png_sequence"] | None = None
    """Write videos, or folders of PNG frames. By default each output's name decides."""
    output_video_mbps: Annotated[float, Field(ge=0.001, le=2000)] | None = None
    """Encode video at this many megabits a second. By default the bit rate varies, to keep a
    constant, high quality."""
    background: Text | None = None
    """Put this colour, picture or video behind the person. By default the background is
    transparent where the format allows it (PNG, WebM, MOV), and green elsewhere."""
    downsample_ratio: Ratio = None
    input_resize: Size | None = None
    """Resize every frame to this width and height before it is matted."""
    input_type: Literal["auto", "frames", "photos", "videos"] = "auto"
    """Take only the pictures, as one clip for each folder or as unrelated photographs, or only the
    videos. With auto all are taken, and the pictures' content decides."""
    frame_rate: Annotated[str | float, BeforeValidator(str), argument(metavar="RATE")] = 30
    """Play a folder of frames at this rate, such as 25 or 24000/1001."""
    seq_chunk: Annotated[int, Field(ge=1, le=1024)] = 1
    """Give the network this many frames at once. More keep a GPU busier."""
    device: Device = None
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    """Run a weights file's network in this precision. 16 bits are meant for a GPU."""
    variant: str | None = None
    """Refuse the checkpoint unless it holds this architecture. By default any is taken."""
    keyframes: Annotated[
        dict[int, UserPath] | None,
        BeforeValidator(_numbered),
        argument("--keyframe", action="append", metavar="N=FILE"),
    ] = None
    """Use FILE as the matte of frame N, counted from 0, and correct the frames around it to match.
    Repeat the flag for more frames."""
    keyframe_reach: Whole = 30
    """Carry each keyframe's correction this many frames each way."""
    fusion_checkpoint: UserPath | None = None
    """Refine the carried corrections with this network, which --passes fusion trains."""
    num_workers: int = 0
    """This flag is accepted for RobustVideoMatting's command lines, and has no effect. Decoding
    always has a thread of its own."""
    progress: Annotated[bool, argument("--disable-progress")] = True
    """Show no progress bar."""

    @property
    def outputs(self) -> dict[str, Path]:
        """Those that are named, by layer."""
        layers = "composition", "alpha", "foreground"
        return {layer: path for layer in layers if (path := getattr(self, f"output_{layer}"))}

    @property
    def rate(self) -> Fraction:
        try:
            rate = Fraction(self.frame_rate)
        except (ValueError, ZeroDivisionError):
            rate = Fraction(0)
        if not 0 < rate <= 1000:
            raise MattekdError(
                f"--frame-rate must be a rate like 25 or 24000/1001, not {self.frame_rate}."
            )
        return rate.limit_denominator(1001)
