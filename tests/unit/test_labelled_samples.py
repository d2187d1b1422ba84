"""Samples of stored labels: empty scenes, and harder views whose labels stay true."""

import numpy as np
import pytest

from mattekd.dataset.augment import hardening
from mattekd.dataset.sampling import Crop, seeded
from mattekd.dataset.sets.labelled import LabelledFootage, beside_people
from mattekd.dataset.sources.labels import Labelled
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.media.footage import Piece


def person_in(columns):
    """A white person in a black room."""
    pha = np.zeros((48, 96, 1), np.uint8)
    pha[:, columns] = 255
    return Labelled(pha.repeat(3, 2), pha.repeat(3, 2), pha)


class Store:
    def read(self, piece, places):
        return dict.fromkeys(places, person_in(slice(8, 40)))


def test_some_samples_show_nobody_and_every_label_fits_its_picture(monkeypatch):
    monkeypatch.setattr(hardening.photometric, "add_noise", lambda *_: None)
    untidy = []
    monkeypatch.setattr(hardening, "lay_out_clothes", lambda *_: untidy.append(True))
    footage, empty = LabelledFootage(Store(), [Piece(0, range(1))], (), 64, 2), 0
    for number in range(200):
        sample = footage.load(0, seeded(number), Crop(36, 64))
        grey, pha = sample["img"].mean(-1), sample["pha"][..., 0]
        if not pha.any():
            empty += 1
            assert np.ptp(grey) < 8
        elif (pha == 0).any():
            assert grey[pha == 255].mean() > grey[pha == 0].mean() + 20
    assert 25 < empty < 55
    assert 0.2 < len(untidy) / empty < 0.6


@pytest.mark.parametrize(
    ("columns", "room"),
    [(slice(8, 40), slice(42, 96)), (slice(60, 90), slice(58)), (slice(8, 90), None), ([], None)],
)
def test_the_room_beside_people_keeps_its_distance(columns, room):
    assert beside_people(person_in(columns).pha) == room


def test_a_badly_filmed_foreground_has_the_frames_light():
    clean, harder = example_clip((64, 48), 2), 0
    for number in range(40):
        img, fgr = clean.copy(), clean.copy()
        hardening.film_badly(seeded(number), img, fgr)
        harder += not np.array_equal(img, clean)
        assert np.abs(img.mean((1, 2)) - fgr.mean((1, 2))).max() < 10
    assert harder > 30


def test_clutter_stands_still_and_leaves_most_of_the_scene():
    scenes = np.zeros((30, 2, 108, 192, 3), np.uint8)
    for number, scene in enumerate(scenes):
        hardening.clutter(seeded(number), scene, np.full_like(scene[0], 255))
    assert np.array_equal(scenes[:, 0], scenes[:, 1])
    assert 0.02 < scenes.mean() / 255 < 0.3


@pytest.mark.parametrize(("width", "head"), [(40, 30), (150, 100)])
def test_clothes_that_lie_about_hold_neither_a_head_nor_the_room(width, head):
    img, pha = np.full((180, 200, 3), (0, 255, 0), np.uint8), np.zeros((180, 200, 1), np.uint8)
    img[10:, :width], pha[10:, :width] = (0, 0, 255), 255
    img[10 : 10 + head, :width] = 255, 0, 0
    scenes = np.zeros((20, 2, 108, 192, 3), np.uint8)
    for number, scene in enumerate(scenes):
        hardening.lay_out_clothes(seeded(number), scene, img, pha)
    assert not scenes[..., :2].any()
    assert 0.02 < scenes[..., 2].mean() / 255 < 0.3


@pytest.mark.parametrize("columns", [[], slice(8, 20)])
def test_nobody_or_somebody_far_away_gives_no_clothes(columns):
    scene, (img, _, pha) = np.zeros((1, 108, 192, 3), np.uint8), person_in(columns)
    hardening.lay_out_clothes(seeded(0), scene, img, pha)
    assert not scene.any()
