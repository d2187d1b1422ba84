"""Running every entry on each frame as it is decoded."""

import numpy as np
from tqdm import tqdm

from mattekd.errors import MattekdError
from mattekd.evaluation.comparison.entries import Entry, TimedEntries
from mattekd.evaluation.comparison.selection import Clip, Selection
from mattekd.evaluation.comparison.side_by_side import SideBySideVideo
from mattekd.evaluation.folders import Layers
from mattekd.evaluation.scoring import ClipScorer, Result
from mattekd.inference.predictors import to_bytes, to_floats

CONSTANTS = {"an empty matte": 0, "a solid matte": 255}

Scored = Entry | str
"""An entry, or the name of a constant."""


class Scores:
    """In its worst frames, the first entry of a shown pair has the other's matte as `rival`."""

    def __init__(self, timed: TimedEntries) -> None:
        self._timed = timed
        self.clips: list[Clip] = []
        scored: list[Scored] = [*timed.entries, *CONSTANTS]
        self.results = {key: Result() for key in scored}

    def score(self, chosen: Selection, video: SideBySideVideo | None) -> None:
        total = sum(clip.length for clip in chosen.clips)
        with tqdm(total=total, desc="Scoring", unit="frame", disable=None, leave=False) as bar:
            for clip in chosen.clips:
                metrics = ["pha_mad", "pha_dtssd"] if clip.length > 1 else ["pha_mad"]
                scorers = {key: ClipScorer(clip.name, metrics) for key in self.results}
                try:
                    for run in clip.runs:
                        self._score_run(chosen, clip, run, scorers, video, bar)
                except MattekdError as error:
                    chosen.leave_out(clip.name, error)
                    continue
                self.clips.append(clip)
                for key, scorer in scorers.items():
                    self.results[key].add(scorer.scores, scorer.worst)
        chosen.require_some(self.clips)

    def _score_run(
        self,
        chosen: Selection,
        clip: Clip,
        run: range,
        scorers: dict[Scored, ClipScorer],
        video: SideBySideVideo | None,
        bar: tqdm,
    ) -> None:
        entries, pairs = self._timed.entries, self._timed.shown_pairs
        cases = {entry: entry.case(clip.size) for entry in entries}
        for scorer in scorers.values():
            scorer.reset()
        for number, true in zip(run, chosen.read(clip, run), strict=True):
            src = to_floats([true["img"]])
            # In 8 bits, as `evaluate` scores them and `infer` saves them.
            preds: dict[Scored, Layers] = {
                entry: {"pha": to_bytes(predictor(src, ratio)[1])[0]}
                for entry, (predictor, ratio) in cases.items()
            }
            reference = true.setdefault("pha", preds[entries[0]]["pha"])
            preds |= {name: {"pha": np.full_like(reference, v)} for name, v in CONSTANTS.items()}
            for ours, theirs in pairs:
                preds[ours]["rival"] = preds[theirs]["pha"]
            for key, scorer in scorers.items():
                scorer.add(str(number) if clip.length > 1 else "", true, preds[key])
            if video is not None:
                in_pairs = [preds[entry]["pha"] for pair in pairs for entry in pair]
                video.add(clip, true["img"], [reference, *in_pairs])
            bar.update()
