import numpy as np
import pytest
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as reference

from mattekd.dataset.augment import easing, geometry, photometric
from mattekd.dataset.sampling import SPEEDS, Crop, frame_offsets, seeded, shuffled
from mattekd.media.frames import Source
from tests.parity.seeded import seeded_frames


def picture(seed, height=48, width=48):
    return (255 * seeded_frames("x", (3, height, width), seed)).byte()


def as_clip(image):
    return image.permute(1, 2, 0).contiguous().numpy()[None].copy()


def warp(image, matrix, crop, detail=10_000):
    size = image.shape[1::-1]
    return geometry.warp_clip(Source([0], size, lambda *_: image), matrix, crop, detail=detail)[0]


def test_there_are_31_curves_from_zero_to_one():
    t = np.linspace(0, 1, 2001)
    assert len({curve(t).round(6).tobytes() for curve in easing.CURVES.values()}) == 31
    for name, curve in easing.CURVES.items():
        assert curve(t)[[0, -1]] == pytest.approx([0, 1], abs=1e-9), name
        assert name == "step" or np.abs(np.diff(curve(t))).max() < 0.04, name


@pytest.mark.parametrize(
    ("name", "t", "value"),
    [("quad in-out", 0.25, 0.125), ("bounce out", 0.5, 0.765625), ("back in", 0.5, -0.0876975)],
)
def test_known_points_of_the_curves(name, t, value):
    assert easing.CURVES[name](np.array(t)) == pytest.approx(value)


def test_crops_are_multiples_of_16_from_half_the_size_up():
    crops = {Crop.draw(seeded(i), 128) for i in range(500)}
    assert crops == {(h, w) for h in (64, 80, 96, 112) for w in (64, 80, 96, 112)}


def test_frame_order():
    orders = [frame_offsets(seeded(i), 5, SPEEDS) for i in range(2000)]
    assert {abs(order[-1] - order[0]) / 4 for order in orders} == set(SPEEDS)
    assert {order.min() for order in orders} == set(range(5))
    assert np.mean([order[0] > order[-1] for order in orders]) == pytest.approx(0.5, abs=0.05)


def test_each_epoch_takes_every_sample_once_in_a_new_order():
    draws = shuffled(1, "lr", 20, range(40))
    first, second = ([d.sample for d in draws if d.epoch == epoch] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


@pytest.mark.parametrize("seed", range(5))
def test_one_warp_matches_torchvisions_steps_in_a_row(seed):
    image = reference.gaussian_blur(picture(seed, 120, 200), 9, 3)
    pose = geometry.draw_pose(seeded(seed), 10, (1.2, 1.5), 5)
    degrees, across, down, scale, shear = pose.tolist()
    moved = reference.affine(
        image, degrees, [across * 200, down * 120], scale, [shear, 0], InterpolationMode.BILINEAR
    )
    square = reference.resize(reference.center_crop(moved, [120, 132]), [96, 96])
    expected = as_clip(reference.center_crop(square, [64, 96]))[0]

    size, crop = (200, 120), Crop(64, 96)
    matrix = geometry.centred_crop(size, (0.9, 1.1), crop) @ geometry.affine(pose, size)
    assert np.abs(warp(as_clip(image)[0], matrix, crop) - expected.astype(int)).mean() < 1


def test_shrinking_does_not_alias():
    stripes = np.zeros((300, 300, 1), np.uint8)
    stripes[:, ::2] = 255
    small = warp(stripes, np.diag([0.19, 0.19, 1]), Crop(48, 48))
    assert 100 < small.min() <= small.max() < 155


def test_what_a_warp_uncovers_is_black_and_masks_stay_hard():
    white = np.full((32, 32, 1), 255, np.uint8)
    mask = warp(white, geometry.affine(np.array([20, 0, 0, 0.6, 0]), (32, 32)), Crop(32, 32), None)
    assert np.unique(mask).tolist() == [0, 255]
    assert mask.mean() / 255 == pytest.approx(0.36, abs=0.02)


def test_a_random_crop_stays_inside_the_image():
    corners = np.array([[-16, -16, 1], [16, 16, 1]]).T
    areas = []
    for seed in range(200):
        matrix = geometry.random_crop(seeded(seed), (100, 90), (0.5, 1), (0.7, 1.3), Crop(32, 32))
        box = (np.linalg.inv(matrix) @ corners)[:2]
        assert (np.abs(box) <= np.array([[50], [45]]) + 1e-9).all()
        areas.append(np.diff(box).prod() / 9000)
    assert 0.5 <= min(areas) < 0.55
    assert 0.9 < max(areas) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_colour_matches_torchvision(seed):
    image, setting = (
        picture(seed),
        seeded(seed).uniform((0.7, 0.7, 0.7, -0.15), (1.3, 1.3, 1.3, 0.15)),
    )
    for step, name in enumerate(("brightness", "contrast", "saturation", "hue")):
        expected = getattr(reference, f"adjust_{name}")(image / 255, setting[step])
        clip = as_clip(image)
        photometric.adjust_colour(clip, setting, order=[step])
        assert np.abs(clip - as_clip(255 * expected)).max() < 1, name  # One 8-bit level.


def test_sharpness_matches_torchvision():
    image = picture(0)
    clip = as_clip(image)
    photometric.sharpen(seeded(0), [clip], zoom=1)
    expected = 255 * reference.adjust_sharpness(image / 255, seeded(0).uniform(0, 8))
    assert np.abs(clip - as_clip(expected))[:, 1:-1, 1:-1].max() < 1


def test_noise_is_grey_half_the_time_and_unbiased():
    clips = np.full((100, 1, 32, 32, 3), 128, np.uint8)
    for seed, clip in enumerate(clips):
        photometric.add_noise(seeded(seed), [clip], zoom=1)
    assert 0.35 < np.mean([(clip[..., 0] == clip[..., 1]).all() for clip in clips]) < 0.65
    assert clips.mean() == pytest.approx(128, abs=0.2)
    assert 10 < max(clip.std() for clip in clips) < 0.2 * 255


def test_blur_matches_torchvision_on_colour_and_alpha():
    image, rng = picture(0), seeded(1)
    colour = np.repeat(as_clip(image), 4, axis=0)
    alpha = colour[..., :1].copy()
    photometric.move_blur(seeded(1), [colour, alpha], zoom=1)
    assert (colour[..., :1] == alpha).all()
    sigmas = easing.motion(rng, lambda: rng.uniform(0, 10, 1), 4)[:, 0].tolist()
    assert min(sigmas) > 1
    for frame, sigma in zip(colour, sigmas, strict=True):
        expected = reference.gaussian_blur(image.float(), int(2 * sigma) | 1, sigma)
        assert np.abs(frame - as_clip(expected)).max() < 1.5


def test_a_pause_holds_one_frame_in_all_clips():
    for seed in range(50):
        first, second = np.arange(6), np.arange(6)
        photometric.pause(seeded(seed), [first, second])
        held = np.flatnonzero(first != np.arange(6))
        assert first.tolist() == second.tolist()
        assert first[held].tolist() == [held[0] - 1] * (held[-1] - held[0] + 1)
