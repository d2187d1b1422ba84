"""Running every entry on each frame as it is decoded, and keeping the scores."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from mattekd.errors import MattekdError
from mattekd.evaluation.comparison.film import Film
from mattekd.evaluation.comparison.footage import Clip, Footage
from mattekd.evaluation.comparison.lineup import Entry, Lineup
from mattekd.evaluation.metrics import pha_dtssd, pha_mad
from mattekd.inference.predictors import to_bytes, to_floats

WORST_CLIPS = 3
CONSTANTS = {"an empty matte": 0, "a solid matte": 255}
_CPU = torch.device("cpu")

Scored = Entry | str
"""An entry, or the name of a constant."""


@dataclass
class Tally:
    """The scores of one entry. None of them is kept for each frame of each clip."""

    mad_by_clip: list[float] = field(default_factory=list)
    dtssd_by_clip: list[float] = field(default_factory=list)
    mad_sums: list[float] = field(default_factory=list)
    """By frame number."""

    def add(self, mad: Sequence[float], dtssd: Sequence[float]) -> None:
        self.mad_by_clip.append(float(np.mean(mad)))
        if len(mad) > 1:
            self.dtssd_by_clip.append(float(np.mean(dtssd)))
            self.mad_sums = list(map(sum, itertools.zip_longest(self.mad_sums, mad, fillvalue=0)))


class BadFrame(NamedTuple):
    """A frame with its mattes, and their MADs, for a pair that the page sets side by side."""

    mads: tuple[float, float]
    clip: Clip
    number: int
    picture: np.ndarray
    reference: np.ndarray
    mattes: tuple[np.ndarray, np.ndarray]


class Scores:
    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup
        self.clips: list[Clip] = []
        scored: list[Scored] = [*lineup.entries, *CONSTANTS]
        self.tallies = {key: Tally() for key in scored}
        self.worst: list[list[BadFrame]] = [[] for _ in lineup.shown_pairs]
        """For each pair, the worst frames of its first entry, at most one a clip."""

    def score(self, footage: Footage, film: Film | None) -> None:
        total = sum(clip.length for clip in footage.clips)
        with tqdm(total=total, desc="Scoring", unit="frame", disable=None, leave=False) as bar:
            for clip in footage.clips:
                try:
                    self._score_clip(footage, clip, film, bar)
                except MattekdError as error:
                    footage.leave_out(clip.name, error)
        footage.require_some(self.clips)

    def mad_by_frame(self, key: Scored) -> list[float]:
        lengths = np.array([clip.length for clip in self.clips if clip.length > 1])
        sums = enumerate(self.tallies[key].mad_sums)
        return [float(total / (lengths > number).sum()) for number, total in sums]

    def _score_clip(self, footage: Footage, clip: Clip, film: Film | None, bar: tqdm) -> None:
        entries, pairs = self._lineup.entries, self._lineup.shown_pairs
        cases = {entry: entry.case(clip.size) for entry in entries}
        mad, dtssd = ({key: list[float]() for key in self.tallies} for _ in range(2))
        before: dict[Scored, torch.Tensor] = {}
        worst: dict[int, BadFrame] = {}
        for number, (picture, true_matte) in enumerate(footage.frames(clip)):
            src = to_floats([picture], _CPU)
            # In 8 bits, as `evaluate` scores them and `infer` saves them.
            mattes: dict[Scored, np.ndarray] = {
                entry: to_bytes(predictor(src, ratio)[1])[0]
                for entry, (predictor, ratio) in cases.items()
            }
            reference = mattes[entries[0]] if true_matte is None else true_matte
            mattes |= {name: np.full_like(reference, level) for name, level in CONSTANTS.items()}
            true, zero = to_floats([reference], _CPU), torch.zeros(())
            for key, matte in mattes.items():
                error = to_floats([matte], _CPU) - true
                mad[key].append(pha_mad(error, zero).item())
                both = torch.cat([before.get(key, error), error])
                dtssd[key].append(pha_dtssd(both, zero)[-1].item())
                before[key] = error
            for place, (ours, theirs) in enumerate(pairs):
                if place not in worst or mad[ours][-1] > worst[place].mads[0]:
                    mads, shown = (mad[ours][-1], mad[theirs][-1]), (mattes[ours], mattes[theirs])
                    worst[place] = BadFrame(mads, clip, number, picture, reference, shown)
            if film is not None:
                in_pairs = [mattes[entry] for pair in pairs for entry in pair]
                film.add(clip, number, picture, [reference, *in_pairs])
            bar.update()
        # Only now, so that a clip which breaks off counts for nothing.
        self.clips.append(clip)
        for key, tally in self.tallies.items():
            tally.add(mad[key], dtssd[key])
        for place, frame in worst.items():
            candidates = [*self.worst[place], frame]
            self.worst[place] = heapq.nlargest(WORST_CLIPS, candidates, lambda each: each.mads[0])
