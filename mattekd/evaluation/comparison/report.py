"""What a comparison found. As JSON, this is report.json."""

from typing import Literal

from pydantic import BaseModel

from mattekd import __version__
from mattekd.media.images import Size

FORMAT_VERSION = 2

Role = Literal["first", "model", "rival", "smaller", "constant"]
"""A rival and a smaller one are the first model, on smaller frames."""
Outcome = Literal["better", "level", "worse", "faster"]
"""A model is only `faster` if the first one, made as fast, sees too little to be its rival."""


class ScoredClip(BaseModel):
    name: str
    size: Size
    frames: int
    """How many were scored. A photograph has one."""


class Row(BaseModel):
    """One model at one ratio. Each clip and each photograph counts once in a mean."""

    name: str
    role: Role
    rival_of: str | None = None
    ratio: float | None = None
    """At the timed size. None for a constant matte, and where it is built into the file."""
    file_bytes: int | None = None
    milliseconds: float | None = None
    speedup: float | None = None
    mad: float
    """Of the clips, or of the photographs if there are only those."""
    photos_mad: float | None = None
    spill: float | None = None
    """The excess of green at the edge of people cut from a green screen, in levels of 255."""
    empty_mad: float | None = None
    """In the parts of the footage that show nobody."""
    dtssd: float | None
    """None where there are only photographs."""
    mad_by_clip: list[float]
    """In the order of the report's clips."""
    mad_by_frame: list[float]
    """For each frame number, over the clips that are that long, without the photographs."""

    @property
    def worst_clip(self) -> int:
        return self.mad_by_clip.index(max(self.mad_by_clip))


class Verdict(BaseModel):
    """One model against its rival."""

    model: str
    outcome: Outcome
    """By MAD, against the rival, or a ratio that is no slower if that does better."""
    speedup: float
    mad: float
    dtssd: float | None
    rival: str
    rival_mad: float
    rival_dtssd: float | None
    time_over_rivals: float
    headline: str
    details: list[str]
    command: str | None
    """What runs the first model in that way, unless the model is better."""


class Report(BaseModel):
    version: int = FORMAT_VERSION
    mattekd: str = __version__
    verdicts: list[Verdict]
    has_true_mattes: bool
    """Without them, the reference is the first row."""
    timed_size: Size
    rows: list[Row]
    clips: list[ScoredClip]
    notes: list[str]
    """What was left out, and what else a reader should know."""

    @property
    def reference(self) -> str:
        return "the true mattes" if self.has_true_mattes else self.rows[0].name

    def row_of(self, verdict: Verdict) -> Row:
        return next(row for row in self.rows if row.name == verdict.model)


def figure(value: float | None) -> str:
    """Write a measurement with no more digits than mean something."""
    if value is None:
        return "–"
    return f"{value:.{0 if value >= 100 or value == 0 else 1 if value >= 1 else 2}f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
