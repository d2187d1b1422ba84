"""`mattekd compare`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from mattekd.config.sections import Section
from mattekd.config.values import Folder, Size, UserPath, Whole, argument

log = logging.getLogger(__name__)


class Options(Section):
    """Find out whether each model beats the first one, run on smaller frames to be as fast."""

    models: Annotated[list[str], argument("models", nargs="+", metavar="MODEL")]
    """Each is a weights file, a training checkpoint or an exported file. The first is the one to
    beat, such as the teacher. MODEL@0.5 runs it with a downsample ratio of 0.5."""
    footage: Annotated[
        tuple[UserPath, ...], argument(nargs="+", action="extend", metavar="PATH")
    ] = ()
    """Run the models on these videos and photographs, or on those in these folders. A folder of
    frames is a clip too. Leave it out if --true-dir holds the pictures."""
    true_dir: Folder | None = None
    """Score against these true mattes, which are named like the footage, or against a test set
    that `evaluate` takes. By default the first model's mattes count as true."""
    output: Folder = Path("report")
    """Write report.html and report.json into this folder."""
    size: Size | None = None
    """Scale all footage to cover this width and height, and crop it. By default larger footage is
    shrunk to a long side of 512."""
    max_frames: Whole = 100
    """Score at most N frames from all over a clip. 0 scores all."""
    max_clips: Whole = 20
    """Score at most N clips. 0 scores all."""
    max_photos: Whole = 100
    """Score at most N photographs. 0 scores all."""
    input_type: Literal["auto", "frames", "photos"] = "auto"
    """Take each folder of pictures as the frames of one clip, or as unrelated photographs. With
    auto, its files decide."""


def run(options: Options) -> None:
    from mattekd.evaluation.comparison import Limits, compare, summary
    from mattekd.memory import reuse_freed_memory

    reuse_freed_memory()
    report = compare(
        options.models,
        options.footage,
        options.output,
        true_dir=options.true_dir,
        limits=Limits(options.max_frames, options.max_clips, options.max_photos, options.size),
        input_type=options.input_type,
    )
    log.info("\n%s\n\nOpen %s in a browser.", summary(report), options.output / "report.html")
