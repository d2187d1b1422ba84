"""The part of a checkpoint that is not tensors."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from mattekd.config.settings import Settings
from mattekd.dataset.sources.split import Record
from mattekd.training.plan import Progress

WATCHED_SCORES = {
    "loss": ("valid_loss", 1),
    "mad": ("valid_pha_mad", 1),
    "miou": ("valid_seg_miou", -1),
}
"""For each best-<name>.pth, its score, and the sign that makes lower better."""
RUN_ID = "the run's id"
"""The key of `layout` under which a resumed run finds its dashboards again."""
START = "the file of --checkpoint"


class Input(TypedDict):
    checksum: str
    source: str
    """Where it was read from. Only the checksum is compared."""


@dataclass
class RunState:
    """Its fields are keys of checkpoint.json: changing one changes the stored format."""

    progress: Progress
    horizon: int
    """The length of the rate schedule."""
    best: dict[str, float] = field(default_factory=dict)
    skipped_steps: int = 0
    validation_due: bool = False
    """Saves come before validation, so a checkpoint can still owe one."""
    loss_scale: dict[str, float] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    """The ranks, the engine, the data and the earlier stages, to notice when they change."""
    saved_at: float = 0
    held_out: Record | None = None
    """The record of the run's `Split`. Checkpoints up to format 2 have none."""
    made_from: dict[str, Input] = field(default_factory=dict)
    changes: list[tuple[int, str]] = field(default_factory=list)
    """What was changed in the course of the run, and at which step."""
    epoch_length: int | None = None
    """The iterations that an epoch had when the run began. The schedule counts in those."""
    last_epoch: int = 0
    """The N of the `epoch-N.pth` that holds these weights."""
    seconds: float = 0
    scores: dict[str, float] = field(default_factory=dict)
    """Those of the last validation."""
    best_checksums: dict[str, str] = field(default_factory=dict)
    """For each of `best`, a checksum of the weights and of the samples that gave it."""

    def checksums(self) -> dict[str, str]:
        return {name: each["checksum"] for name, each in self.made_from.items()}

    def has_ended(self, settings: Settings) -> bool:
        """Return whether these settings leave nothing to train."""
        progress, minutes = self.progress, settings.schedule_minutes
        return (
            progress.epoch >= settings.epoch_end
            or progress.iterations >= (settings.max_steps or math.inf)
            or (progress.iterations > 0 and self.seconds >= 60 * (minutes or math.inf))
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunState":
        state = cls(**deepcopy({**stored, "progress": Progress(**stored["progress"])}))
        if start := state.layout.pop("the checksum of --checkpoint", None):  # Format 2.
            state.made_from[START] = Input(checksum=start, source="")
        return state
