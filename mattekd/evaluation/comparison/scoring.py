"""Running every entry on each frame as it is decoded."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from mattekd.errors import MattekdError
from mattekd.evaluation.comparison.entries import Entry, TimedEntries
from mattekd.evaluation.comparison.selection import Clip, Selection
from mattekd.evaluation.comparison.side_by_side import SideBySideVideo
from mattekd.evaluation.folders import Layers
from mattekd.evaluation.scoring import ClipScorer, Result

CONSTANTS = {"an empty matte": 0, "a solid matte": 255}
_METRICS = "pha_mad", "pha_dtssd"

Scored = Entry | str
"""An entry, or the name of a constant."""
Scores = dict[Scored, Result]
"""In its worst frames, the first entry of a shown pair has the other's matte as `rival`."""


def score(timed: TimedEntries, chosen: Selection, video: SideBySideVideo | None) -> Scores:
    """A clip that cannot be read to its end leaves the selection."""
    scored: list[Scored] = [*timed.entries, *CONSTANTS]
    scores = {key: Result() for key in scored}
    total = sum(clip.length for clip in chosen.clips)
    with tqdm(total=total, desc="Scoring", unit="frame", disable=None, leave=False) as bar:
        for clip in list(chosen.clips):
            scorers = {key: ClipScorer(clip.name, _METRICS, clip.length == 1) for key in scores}
            try:
                for run in clip.runs:
                    frames = zip(run, chosen.read(clip, run), strict=True)
                    _score_run(timed, clip, frames, scorers, video, bar)
            except MattekdError as error:
                chosen.clips.remove(clip)
                chosen.leave_out(clip.name, error)
                continue
            for key, scorer in scorers.items():
                scores[key].add(scorer)
    chosen.require_some()
    return scores


def _score_run(
    timed: TimedEntries,
    clip: Clip,
    frames: Iterable[tuple[int, Layers]],
    scorers: dict[Scored, ClipScorer],
    video: SideBySideVideo | None,
    bar: tqdm,
) -> None:
    cases = {entry: entry.case(clip.size) for entry in timed.entries}
    for scorer in scorers.values():
        scorer.reset()
    for number, true in frames:
        preds: dict[Scored, Layers] = {
            entry: {"pha": predictor.matte(true["img"], ratio)[1][..., None]}
            for entry, (predictor, ratio) in cases.items()
        }
        reference = true.setdefault("pha", preds[timed.entries[0]]["pha"])
        preds |= {name: {"pha": np.full_like(reference, v)} for name, v in CONSTANTS.items()}
        for ours, theirs in timed.shown_pairs:
            preds[ours]["rival"] = preds[theirs]["pha"]
        for key, scorer in scorers.items():
            scorer.add(str(number) if clip.length > 1 else "", true, preds[key])
        if video is not None:
            in_pairs = [preds[entry]["pha"] for pair in timed.shown_pairs for entry in pair]
            video.add(clip, true["img"], [reference, *in_pairs])
        bar.update()
