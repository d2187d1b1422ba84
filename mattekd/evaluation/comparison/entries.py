"""What is run: the models, the first one at smaller ratios, and a rival for each other model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mattekd.errors import blaming
from mattekd.evaluation.comparison.models import Model
from mattekd.evaluation.comparison.report import Role
from mattekd.export.timing import Case, frame_times
from mattekd.media.images import Size
from mattekd.ratios import SMALLEST_SIDE, require_enough_pixels

SAME_TIME = 0.05
"""How far a rival's time may be from its model's."""
_SMALLER = (0.75, 0.5, 0.375, 0.25)
_ROUNDS_TO_ESTIMATE, _ROUNDS_TO_CHECK, _ROUNDS_TO_REPORT = 3, 9, 9


@dataclass(frozen=True, eq=False)
class Entry:
    """One model at one ratio."""

    model: Model
    role: Role
    follows: Model | None = None
    """The model of whose ratio this one takes a share. So a rival keeps pace at any size."""
    share: float = 1

    def ratio_at(self, size: Size) -> float:
        ratio = self.model.ratio_at(size)
        if self.follows:
            ratio = min(round(self.share * self.follows.ratio_at(size), 3), ratio)
        return max(ratio, SMALLEST_SIDE / min(size))

    def case(self, size: Size) -> Case:
        """Return a predictor with states of its own, and the ratio to give it."""
        predictor = copy.copy(self.model.predictor)
        predictor.reset()
        ratio = self.ratio_at(size)
        is_default = ratio == predictor.default_ratio(size)
        return predictor, None if predictor.fixed_size or is_default else ratio


@dataclass(frozen=True)
class TimedEntries:
    size: Size
    milliseconds: dict[Entry, float]
    """For every entry, from one run. The first model comes first, and a rival after its model."""
    rivals: dict[Entry, Entry]
    """That of a model which is no faster than the first is the first itself."""

    @property
    def entries(self) -> list[Entry]:
        return list(self.milliseconds)

    @property
    def shown_pairs(self) -> list[tuple[Entry, Entry]]:
        """Return what the page sets side by side: without rivals, two smaller ratios."""
        entries = self.entries
        return list(self.rivals.items()) or [(entries[len(entries) // 2], entries[-1])]

    def name(self, entry: Entry) -> str:
        if entry.follows is None:
            return entry.model.name
        return f"{entry.model.name} at ratio {entry.ratio_at(self.size):.3g}"


def time_entries(models: Sequence[Model], size: Size) -> TimedEntries:
    for model in models:
        with blaming(f"{model.name}: "):
            require_enough_pixels(size, model.ratio or 1)
    first, others = Entry(models[0], "first"), [Entry(model, "model") for model in models[1:]]
    ladder = {first.ratio_at(size): first}
    for share in _SMALLER:
        smaller = Entry(first.model, "smaller", first.model, share)
        ladder.setdefault(smaller.ratio_at(size), smaller)
    rivals = _find_rivals(list(ladder.values()), others, size) if others else {}
    pairs = (entry for pair in rivals.items() for entry in pair)
    entries = list(dict.fromkeys([first, *pairs, *ladder.values()]))
    return TimedEntries(size, _times(entries, size, _ROUNDS_TO_REPORT), rivals)


def _find_rivals(ladder: list[Entry], others: list[Entry], size: Size) -> dict[Entry, Entry]:
    """Read each rival's ratio off the first model's curve of times, check it, and correct once."""
    first = ladder[0]
    rising = [replace(first, follows=first.model, share=0), *reversed(ladder)]
    times = _times([*rising, *others], size, _ROUNDS_TO_ESTIMATE)
    # Time is nearly linear in the pixels that the network sees.
    areas = [entry.ratio_at(size) ** 2 for entry in rising]
    curve = np.maximum.accumulate([times[entry] for entry in rising])

    def rival(entry: Entry, milliseconds: float) -> Entry:
        if milliseconds >= (1 - SAME_TIME) * times[first]:
            return first
        ratio = float(np.interp(milliseconds, curve, areas)) ** 0.5
        return Entry(first.model, "rival", entry.model, ratio / entry.model.ratio_at(size))

    rivals = {entry: rival(entry, times[entry]) for entry in others}
    checked = _times([each for pair in rivals.items() for each in pair], size, _ROUNDS_TO_CHECK)
    for entry, guess in rivals.items():
        if abs((excess := checked[guess] / checked[entry]) - 1) > SAME_TIME:
            expected = float(np.interp(guess.ratio_at(size) ** 2, areas, curve))
            rivals[entry] = rival(entry, expected / excess)
    return rivals


def _times(entries: Sequence[Entry], size: Size, rounds: int) -> dict[Entry, float]:
    entries = list(dict.fromkeys(entries))
    times = frame_times([entry.case(size) for entry in entries], size, rounds)
    return dict(zip(entries, times, strict=True))
