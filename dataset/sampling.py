"""Which samples a batch holds, and the random numbers behind them."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

Rng = np.random.Generator
Sample = dict[str, np.ndarray]
"""Clips by name, each (T, H, W, C) uint8."""

SPEEDS = (0.5, 1, 2, 3, 4, 5)


def seeded(*key: int | str) -> Rng:
    """Return a generator that depends on the key alone."""
    return np.random.default_rng([zlib.crc32(k.encode()) if isinstance(k, str) else k for k in key])


class Crop(NamedTuple):
    """The centre, height × width, of a sample resized to a square of the longer of the two."""

    height: int
    width: int

    @staticmethod
    def sides(size: int, few: bool = False) -> list[int]:
        """Return the equally likely sides of a random crop: [size/2, size), to multiples of 16.

        `few` keeps the middle one of each quarter of them.
        """
        sides = [side // 16 * 16 for side in range(size // 2, size)]
        return [sides[len(sides) * eighths // 8] for eighths in (1, 3, 5, 7)] if few else sides

    @classmethod
    def draw(cls, rng: Rng, size: int, few: bool = False) -> "Crop":
        return cls(*rng.choice(cls.sides(size, few), 2).tolist())


class SampleSet(Protocol):
    """An indexed set of clips."""

    size: int
    """The side of the square that the augmentation is defined on."""

    def __len__(self) -> int: ...

    def load(self, index: int, rng: Rng, crop: Crop) -> Sample: ...

    def describe(self, index: int) -> str:
        """Name the files behind a sample, for messages."""
        ...

    def fingerprint(self) -> str:
        """Tell this data from other data by its content, without reading much of it."""
        ...


class StreamSet(SampleSet, Protocol):
    """A set whose clips can be as long as is asked for."""

    def load(self, index: int, rng: Rng, crop: Crop, frames: int | None = None) -> Sample: ...


class Starts:
    """Counts the samples of clips of these lengths, where one begins every `step` frames."""

    def __init__(self, lengths: np.ndarray, step: int) -> None:
        self._step, self._firsts = step, np.append(0, np.cumsum(-(-lengths // step)))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Return a sample's place among the lengths, and its first frame."""
        place = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return place, int(index - self._firsts[place]) * self._step


class Draw(NamedTuple):
    """One sample of a set, with the epoch that seeds its augmentation."""

    epoch: int
    sample: int


class Request(NamedTuple):
    """All that determines a batch."""

    set_name: str
    seed: int
    draws: tuple[Draw, ...]
    crop: Crop
    frames: int | None = None
    """The length of a stream's clips. Other clips have their set's."""
    window: range | None = None
    """The frames of those clips that the batch holds."""


def shuffled(seed: int, set_name: str, length: int, positions: Sequence[int]) -> tuple[Draw, ...]:
    """Look positions up in an endless series of epochs, each in an order of its own."""
    places = (divmod(position, length) for position in positions)
    return tuple(Draw(e, int(_order(seed, set_name, e, length)[i])) for e, i in places)


@lru_cache(maxsize=16)
def _order(seed: int, set_name: str, epoch: int, length: int) -> np.ndarray:
    return seeded(seed, set_name, "order", epoch).permutation(length)


def frame_offsets(rng: Rng, frames: int, speeds: Sequence[float]) -> np.ndarray:
    """Draw a speed, a shift and a direction, and return each frame's distance from the start."""
    offsets = (np.arange(frames) * rng.choice(speeds)).astype(int) + rng.integers(frames)
    return offsets[::-1] if rng.random() < 0.5 else offsets


def back_and_forth(numbers: np.ndarray, length: int) -> np.ndarray:
    """Keep frame numbers within a clip by turning round at its ends, which shows no cut."""
    phases = numbers % (2 * length)
    return np.minimum(phases, 2 * length - 1 - phases)
