"""Streams, and dividing footage for labelling."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request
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
