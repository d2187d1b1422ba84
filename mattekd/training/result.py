"""What a training tells the program that started it. Importing this needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

Callback = Callable[[int, dict[str, float]], object]
"""Takes a step and the values logged at it, by tag. Returns True to stop the run."""


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What a run came to. Of several stages, it describes the last one that ran."""

    checkpoint_dir: Path
    log_dir: Path
    step: int = 0
    """The step reached, which a resumed run would take next."""
    stop_reason: str | None = None
    """Why the run stopped before its end, if it did."""
    scores: dict[str, float] = field(default_factory=dict)
    """The last validation's scores, by tag."""
    best_scores: dict[str, float] = field(default_factory=dict)
    """The best so far of each score that has a best-*.pth, by tag."""
    weights: Path | None = None
    """The network's plain weights at `step`."""
    best_weights: dict[str, Path] = field(default_factory=dict)
    """The plain weights that gave each of `best_scores`."""

    @property
    def finished(self) -> bool:
        return self.stop_reason is None
