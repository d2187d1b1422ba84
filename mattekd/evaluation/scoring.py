"""Scoring predictions frame by frame, for `evaluate` and `compare` alike."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mattekd import evaluation
from mattekd.evaluation.folders import Layers

METRICS = ("pha_mad", "pha_mse", "pha_grad", "pha_conn", "pha_dtssd", "fgr_mad", "fgr_mse")
_WORST_FRAMES = 6
_TOO_MUCH, _MISSING = (239, 68, 68), (59, 130, 246)


class BadFrame(NamedTuple):
    mad: float
    clip: str
    frame: str
    """Empty for a photograph."""
    true: Layers
    pred: Layers


@dataclass
class Result:
    """The scores of one set of predictions. A photograph counts as a clip of one frame."""

    clips: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By clip and metric, a value for each frame. NaN where a frame has no foreground."""
    worst: list[BadFrame] = field(default_factory=list)
    """At most one a clip."""

    def means(self, subset: str | None = None) -> dict[str, float]:
        """Average over the clips for each frame number, then over those, as the papers do."""
        clips = [c for name, c in self.clips.items() if subset in (None, name.rpartition("/")[0])]
        return {
            metric: known_mean(means_by_frame(clip.get(metric, []) for clip in clips))
            for metric in METRICS
            if any(metric in clip for clip in clips)
        }

    def add(self, scorer: "ClipScorer") -> None:
        self.clips[scorer.worst.clip] = scorer.scores
        self.worst = heapq.nlargest(_WORST_FRAMES, [*self.worst, scorer.worst], lambda f: f.mad)


class ClipScorer:
    """Takes the frames of one clip in turn."""

    def __init__(self, clip: str, metrics: Sequence[str], is_photograph: bool) -> None:
        self._metrics = [metric for metric in metrics if not is_photograph or metric != "pha_dtssd"]
        self.scores: dict[str, list[float]] = {}
        self.worst = BadFrame(-1, clip, "", {}, {})
        self.reset()

    def reset(self) -> None:
        """Forget the frame before, as after a cut."""
        self._before: tuple[Tensor, Tensor] | None = None

    def add(self, frame: str, true: Layers, pred: Layers) -> None:
        mattes = _floats(pred["pha"]), _floats(true["pha"])
        for metric in self._metrics:
            if metric == "pha_dtssd":
                pairs = zip(self._before or mattes, mattes, strict=True)
                value = evaluation.pha_dtssd(*map(torch.cat, pairs))[-1]
            elif metric.startswith("pha"):
                value = getattr(evaluation, metric)(*mattes)
            elif "fgr" in true and "fgr" in pred:
                colours = _floats(pred["fgr"]), _floats(true["fgr"])
                value = getattr(evaluation, metric)(*colours, mattes[1])
            else:
                continue
            self.scores.setdefault(metric, []).append(value.item())
        if (mad := evaluation.pha_mad(*mattes).item()) > self.worst.mad:
            self.worst = BadFrame(mad, self.worst.clip, frame, true, pred)
        self._before = mattes


def known_mean(values: Iterable[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan


def means_by_frame(clips: Iterable[Iterable[float]]) -> list[float]:
    """For each frame number, average over the clips that are that long."""
    return list(map(known_mean, itertools.zip_longest(*clips, fillvalue=np.nan)))


def error_picture(pred: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return a matte in grey, with what is too much in red and what is missing in blue."""
    error = (pred.astype(np.float32) - true) / 255
    colour = np.where(error > 0, _TOO_MUCH, _MISSING)
    return (np.minimum(pred, true) + abs(error) * colour).round().astype(np.uint8)


def _floats(picture: np.ndarray) -> Tensor:
    return torch.from_numpy(picture.astype(np.float32)).div_(255).movedim(-1, 0)[None]
