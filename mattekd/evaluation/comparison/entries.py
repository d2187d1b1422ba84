"""What is run: the models, the first one at smaller ratios, and a rival for each other model."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mattekd.errors import blaming
from mattekd.evaluation.comparison.models import Model
from mattekd.evaluation.comparison.report import Role
from mattekd.export.timing import Case, frame_times
from mattekd.inference.predictors import ResizingPredictor
from mattekd.media.images import Size
from mattekd.ratios import SMALLEST_SIDE, require_enough_pixels, scaled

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
    resizes: bool = False
    """Whether the frame and the alpha are plainly resized, which spares the refiner."""

    def ratio_at(self, size: Size) -> float:
        ratio = self.model.ratio_at(size)
        if self.follows:
            ratio = min(round(self.share * self.follows.ratio_at(size), 3), ratio)
        return max(ratio, SMALLEST_SIDE / min(size))

    def case(self, size: Size, scale: float = 1) -> Case:
        """Return a predictor with states of its own, and the ratio to give it.

        It is for frames that `scale` would bring to `size`, and shows the network the same.
        """
        predictor = copy.copy(self.model.predictor)
        predictor.reset()
        ratio = self.ratio_at(size) * scale
        is_default = math.isclose(ratio, predictor.default_ratio(scaled(size, 1 / scale)))
        if self.resizes:
            return ResizingPredictor(predictor), ratio
        return predictor, None if predictor.fixed_size or is_default else ratio


@dataclass(frozen=True)
class Clock:
    """Times entries that are scored at `size` on frames of the footage's real size."""

    size: Size
    real_size: Size
    picture: np.ndarray | None = None

    @property
    def scale(self) -> float:
        return max(self.size) / max(self.real_size)

    def __call__(self, entries: Sequence[Entry], rounds: int) -> dict[Entry, float]:
        entries = list(dict.fromkeys(entries))
        cases = [entry.case(self.size, self.scale) for entry in entries]
        times = frame_times(cases, self.real_size, rounds, self.picture)
        return dict(zip(entries, times, strict=True))


@dataclass(frozen=True)
class TimedEntries:
    clock: Clock
    milliseconds: dict[Entry, float]
    """For every entry, from one run. The first model comes first, and a rival after its model."""
    rivals: dict[Entry, Entry]
    """The likelier one of each model. That of one which saves no time is the first itself."""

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
        if entry.resizes:
            width, height = scaled(self.clock.real_size, self.ratio(entry))
            return f"{entry.model.name} resized to {width}×{height}"
        return f"{entry.model.name} at ratio {self.ratio(entry):.3g}"

    def ratio(self, entry: Entry) -> float:
        """Return it for the real size."""
        return entry.ratio_at(self.clock.size) * self.clock.scale


def time_entries(models: Sequence[Model], clock: Clock) -> TimedEntries:
    size = clock.size
    for model in models:
        with blaming(f"{model.name}: "):
            require_enough_pixels(size, model.ratio or 1)
    first, others = Entry(models[0], "first"), [Entry(model, "model") for model in models[1:]]
    ladder = {first.ratio_at(size): first}
    for share in _SMALLER:
        smaller = Entry(first.model, "smaller", first.model, share)
        ladder.setdefault(smaller.ratio_at(size), smaller)
    refined, resized = (
        _find_rivals(list(ladder.values()), others, clock, resizes) if others else {}
        for resizes in (False, True)
    )
    rivals, entries = dict(refined), [first]
    for entry in others:
        # More pixels are mostly worth more than the refiner. The verdict takes the better one.
        if resized[entry].ratio_at(size) > (1 + SAME_TIME) * refined[entry].ratio_at(size):
            rivals[entry] = resized[entry]
        entries += [entry, rivals[entry], refined[entry]]
    entries += ladder.values()
    return TimedEntries(clock, clock(entries, _ROUNDS_TO_REPORT), rivals)


def _find_rivals(
    ladder: list[Entry], others: list[Entry], clock: Clock, resizes: bool
) -> dict[Entry, Entry]:
    """Read each rival's ratio off the first model's curve of times, check it, and correct once."""
    first, size = ladder[0], clock.size
    rising = [replace(first, follows=first.model, share=0), *reversed(ladder)]
    rising = [replace(entry, resizes=resizes) for entry in rising]
    times = clock([first, *rising, *others], _ROUNDS_TO_ESTIMATE)
    # Time is nearly linear in the pixels that the network sees.
    areas = [entry.ratio_at(size) ** 2 for entry in rising]
    curve = np.maximum.accumulate([times[entry] for entry in rising])

    def rival(entry: Entry, milliseconds: float) -> Entry:
        if milliseconds >= (1 - SAME_TIME) * times[first]:
            return first
        ratio = float(np.interp(milliseconds, curve, areas)) ** 0.5
        return Entry(first.model, "rival", entry.model, ratio / entry.model.ratio_at(size), resizes)

    rivals = {entry: rival(entry, times[entry]) for entry in others}
    checked = clock([each for pair in rivals.items() for each in pair], _ROUNDS_TO_CHECK)
    for entry, guess in rivals.items():
        if abs((excess := checked[guess] / checked[entry]) - 1) > SAME_TIME:
            expected = float(np.interp(guess.ratio_at(size) ** 2, areas, curve))
            rivals[entry] = rival(entry, expected / excess)
    return rivals
