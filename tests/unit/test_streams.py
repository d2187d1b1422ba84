"""Streams, and dividing footage for labelling."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request, seeded
from mattekd.dataset.sources.pieces import choose_pieces, hold_out_footage
from mattekd.training.streams import place_of


@pytest.mark.parametrize("longest", [1, 2, 5, 8])
def test_streams_run_through_their_parts_in_order(longest):
    places = [place_of(3, "lr", step, longest) for step in range(200)]
    assert places[0][::2] == (0, 0)
    for before, after in pairwise(places):
        if before.is_last:
            assert (after.stream, after.part) == (before.stream + 1, 0)
        else:
            assert after == before._replace(part=before.part + 1)


def test_each_length_of_stream_takes_as_many_steps():
    lengths = Counter(place_of(3, "lr", step, 8).length for step in range(320))
    assert lengths == {1: 80, 2: 80, 4: 80, 8: 80}


class Counting:
    """Frame t of sample n holds 10n + t."""

    size = 4

    def __init__(self):
        self.loads = 0

    def __len__(self):
        return 9

    def load(self, index, rng, crop, frames=None):
        self.loads += 1
        return {"img": (10 * index + np.arange(frames, dtype=np.uint8)).reshape(-1, 1, 1, 1)}


def test_a_stream_is_loaded_once_even_if_it_is_joined_midway():
    windows = [(1, 2), (2, 2), (1, 4), (2, 4), (1, 0)]
    requests = [
        Request("lr", 0, (Draw(0, sample),), Crop(1, 1), 6, range(first, first + 2))
        for sample, first in windows
    ]
    samples = Counting()
    loaded = [
        batch["img"].flatten().tolist() for batch in Loader({"lr": samples}, 0).load(requests)
    ]
    assert loaded == [[12, 13], [22, 23], [14, 15], [24, 25], [10, 11]]
    assert samples.loads == 3


class Lengths(SimpleNamespace):
    root = Path()

    def __len__(self):
        return len(self.lengths)


@pytest.mark.parametrize("seed", range(40))
def test_no_held_out_frame_is_trained_on(seed):
    rng = seeded(seed)
    videos, photographs = rng.choice([0, 1, 2, 3, 7, 80]), rng.choice([3, 7, 500])
    lengths = rng.permutation([*rng.integers(2, 400, videos), *[1] * photographs])
    footage, most = Lengths(lengths=lengths), int(rng.choice([64, 500, 5000]))
    train, valid = choose_pieces(footage, most)
    held = hold_out_footage(footage)

    def frames(pieces):
        return {(int(clip), number) for clip, numbers in pieces for number in numbers}

    assert train
    assert valid
    assert not frames(train) & frames([*held.valid, *held.report])
    assert frames(valid) <= frames(held.valid)
    assert all(number < lengths[clip] for clip, number in frames(train))
    assert len(frames(train)) <= most
    if videos >= 3:
        assert not {clip for clip, _ in train} & {clip for clip, _ in (*held.valid, *held.report)}
