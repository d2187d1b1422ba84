from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Count, Few, Several, Share, UserPath, Whole

DEFAULT_PREFIX = Path("data")
_Side = Annotated[int, Field(ge=64, le=16384)]


class DataSettings(Section):
    """Data and passes"""

    dataset: Literal["videomatte", "imagematte"] = "videomatte"
    """Take the foregrounds and their mattes from the set of videos, or from the set of stills."""
    prefix: UserPath | None = None
    """The folder that holds the data sets, each under its usual name. By default it is `data`, but
    a run on --unlabeled footage reads only the folders that it is given."""
    unlabeled: UserPath | None = None
    """Also train on this folder of pictures and videos, with a teacher's mattes as the labels."""
    labels: UserPath | None = None
    """Have the teacher matte --unlabeled once, and keep its mattes in this folder for this run and
    later ones. Some of the footage is then held out for validation."""
    max_labelled_frames: Count = 200_000
    """Store --labels for about this many frames at most, chosen from all over the footage."""
    passes: (
        Several[Literal["matting", "segmentation", "unlabeled", "codebook", "fusion"]] | None
    ) = None
    """What to train on, joined by commas: any of matting, segmentation and unlabeled. By default,
    all that have data. `codebook` or `fusion`, given alone, trains that instead of the network."""
    resolution_lr: _Side = 512
    """The side in pixels of each sample of the low-resolution passes, before its random crop.
    Samples with stored --labels are whole frames of this long side, but at most 384."""
    seq_length_lr: Few = 15
    """The number of frames in each clip of the low-resolution passes."""
    stream_length: Annotated[int, Field(ge=1, le=64)] = 1
    """Let a clip of the low-resolution matting passes go on for up to this many iterations, with
    the recurrent states carried from each to the next."""
    train_hr: bool = False
    """Add the high-resolution pass, which trains the refiner."""
    resolution_hr: _Side = 2048
    """The side in pixels of each sample of the high-resolution pass, before its random crop."""
    seq_length_hr: Few = 6
    """The number of frames in each clip of the high-resolution pass."""
    downsample_ratio: Share = 0.25
    """In the high-resolution pass, all but the refiner works on frames scaled by this factor."""
    crop_shapes: Literal["few", "published"] | None = None
    """Draw the sides of a random crop from four lengths, or from every multiple of 16 as published.
    By default a new run takes `few` on a GPU or with --compile, and otherwise `published`."""
    num_workers: Whole = 8
    """The number of processes that load data for each rank, up to one for each core."""
    max_unreadable_share: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """A sample that cannot be read is replaced by another. The run ends when more files have failed
    than this share of all samples so far, plus three. With 0, the first failure ends it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        needs_labels = self.unlabeled is None or {*(self.passes or ())} - {"unlabeled", "codebook"}
        if self.prefix is None and needs_labels:
            object.__setattr__(self, "prefix", DEFAULT_PREFIX)

    @property
    def standalone(self) -> str | None:
        """The value of --passes that trains something else than the network, if one is given."""
        return next((name for name in self.passes or () if name in ("codebook", "fusion")), None)

    def wants(self, family: str) -> bool:
        """Whether to run a family of passes, if its data is there."""
        asked = self.passes is None or family in self.passes
        return asked and (family != "unlabeled" or self.unlabeled is not None)
