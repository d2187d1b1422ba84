"""Where a run stands, and what each iteration from there will load."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mattekd.config.settings import Settings
from mattekd.dataset.sampling import Request, SampleSet, seeded, shuffled
from mattekd.training.passes import Pass
from mattekd.training.streams import Place, place_of


@dataclass(frozen=True)
class Progress:
    """The place between two iterations."""

    step: int
    """The next iteration's number in logs, counted from epoch 0."""
    iterations: int
    """Those done since --epoch-start."""
    epoch: int
    positions: dict[str, int]
    """For each set, the samples that all ranks have taken, so any number of ranks can go on."""


@dataclass(frozen=True)
class Plan:
    """A pure function from progress to work. The first pass's set defines the epoch."""

    settings: Settings
    seed: int
    slots: list[list[Pass]]
    sets: Mapping[str, SampleSet]
    accumulation: int
    rank: int
    world_size: int

    @property
    def iterations_per_epoch(self) -> int:
        main = self.slots[0][0]
        return math.ceil(len(self.sets[main.name]) / self._samples_per_step(main))

    @property
    def few_crops(self) -> bool:
        return self.settings.crop_shapes == "few"

    def start(self) -> Progress:
        epoch = self.settings.epoch_start
        return Progress(epoch * self.iterations_per_epoch, 0, epoch, {})

    def passes(self, progress: Progress) -> list[Pass]:
        return [slot[progress.step % len(slot)] for slot in self.slots]

    def place(self, progress: Progress, current: Pass) -> Place:
        longest = current.longest_stream(self.settings)
        return place_of(self.seed, current.name, progress.step, longest)

    def requests(self, progress: Progress, current: Pass) -> list[Request]:
        """Return this rank's batches for one step of a pass."""
        samples, name = self.sets[current.name], current.name
        place, position = self.place(progress, current), self._position(progress, name)
        frames, window = None, None
        if current.longest_stream(self.settings) > 1:
            position = place.stream * self._samples_per_step(current)
            frames = place.length * current.frames
            window = range(place.part * current.frames, (place.part + 1) * current.frames)
        # All ranks draw the same shape, so that none waits for another.
        rng = seeded(self.seed, name, "crop", place.stream)
        crop = current.draw_crop(rng, samples.size, self.few_crops)
        requests = []
        for turn in range(self.accumulation):
            offset = (turn * self.world_size + self.rank) * current.batch_size
            first = position + offset
            draws = shuffled(
                self.seed, name, len(samples), range(first, first + current.batch_size)
            )
            requests.append(Request(name, self.seed, draws, crop, frames, window))
        return requests

    def requests_from(self, progress: Progress) -> Iterator[Request]:
        while self.remaining(progress):
            for current in self.passes(progress):
                yield from self.requests(progress, current)
            progress = self.advance(progress)

    def advance(self, progress: Progress) -> Progress:
        positions = dict(progress.positions)
        for current in self.passes(progress):
            taken = self._samples_per_step(current)
            positions[current.name] = self._position(progress, current.name) + taken
        epoch, main = progress.epoch, self.slots[0][0].name
        if positions[main] >= (epoch + 1) * len(self.sets[main]):
            # The last batch was filled up from the next epoch, which still begins at its start.
            epoch += 1
            del positions[main]
        return Progress(progress.step + 1, progress.iterations + 1, epoch, positions)

    def remaining(self, progress: Progress) -> int:
        """Count the iterations until --epoch-end or --max-steps."""
        later_epochs = self.settings.epoch_end - progress.epoch - 1
        if later_epochs < 0:
            return 0
        left = self.left_in_epoch(progress) + later_epochs * self.iterations_per_epoch
        if self.settings.max_steps is not None:
            left = min(left, max(self.settings.max_steps - progress.iterations, 0))
        return left

    def left_in_epoch(self, progress: Progress) -> int:
        main = self.slots[0][0]
        end = (progress.epoch + 1) * len(self.sets[main.name])
        return math.ceil((end - self._position(progress, main.name)) / self._samples_per_step(main))

    def _samples_per_step(self, current: Pass) -> int:
        return current.batch_size * self.accumulation * self.world_size

    def _position(self, progress: Progress, name: str) -> int:
        # A set begins at the epoch's number, so that a later stage does not replay the first.
        length = len(self.sets[name])
        position = progress.positions.get(name, progress.epoch * length)
        if name == self.slots[0][0].name:  # The set may have changed size since a checkpoint.
            return progress.epoch * length + position % length
        return position
