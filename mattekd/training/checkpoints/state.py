"""The part of a checkpoint that is not tensors."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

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


@dataclass
class RunState:
    """Its fields are keys of checkpoint.json: changing one changes the stored format."""

    progress: Progress
    horizon: int
    """The length of the rate schedule, fixed when the run begins."""
    best: dict[str, float] = field(default_factory=dict)
    skipped_steps: int = 0
    validation_due: bool = False
    """Saves come before validation, so a checkpoint can still owe one."""
    loss_scale: dict[str, float] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    """The ranks, the engine and what the run started from, to notice when they change."""
    saved_at: float = 0
    held_out: Record | None = None
    """The record of the run's `Split`. Checkpoints up to format 2 have none."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunState":
        return cls(**{**stored, "progress": Progress(**stored["progress"])})
