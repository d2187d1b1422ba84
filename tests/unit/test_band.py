"""The work on the edge alone gives what the work on every pixel does."""

import cv2
import numpy as np
import pytest
import torch

from mattekd.inference.band import composite, lift, shrink
from mattekd.inference.in_torch import to_bytes, to_floats
from mattekd.model import MattingNetwork
from mattekd.model.blocks.ops import rescale
from mattekd.model.blocks.refiners import FastGuidedFilter
from mattekd.model.network import lifted, matte
from tests.support import tiny  # noqa: F401  (It registers the architecture.)


def smooth(rng, channels, size, cells=4):
    noise = rng.normal(size=(channels, cells, cells)).astype(np.float32)
    return np.stack([cv2.resize(plane, size, interpolation=cv2.INTER_CUBIC) for plane in noise])


@pytest.mark.parametrize("seed", range(12))
def test_the_band_is_the_dense_matte(seed):
    rng, lean = np.random.default_rng(seed), bool(seed % 2)
    width, height = rng.integers(17, 300, 2).tolist()
    frame = rng.integers(0, 256, (height, width, 3), np.uint8)
    maps = 0.2 * smooth(rng, 8, tuple(rng.integers(4, 17, 2).tolist())) + 0.4 * lean
    maps[1] = 20 * (maps[1] - maps[1].mean())
    dense = lifted(to_floats([frame]), torch.from_numpy(maps)[None], lean)
    fgr, pha = (to_bytes(each)[0].astype(int) for each in dense)
    ours = lift(frame, maps, lean)
    assert abs(ours[1] - pha[..., 0]).mean() < 0.1
    assert (ours[1][(pha[..., 0] == 255) & (ours[1] < 245)]).size == 0
    soft = (ours[1] > 0) & (ours[1] < 255)
    assert abs(ours[0] - fgr)[soft].mean() < 1
    assert np.array_equal(ours[0][~soft], frame[~soft])
    assert np.array_equal(lift(frame, maps[:2], lean)[1], ours[1])


@pytest.mark.parametrize(
    ("size", "ratio"), [((854, 480), 512 / 854), ((101, 77), 0.35), ((64, 48), 0.5)]
)
def test_a_frame_is_shrunk_as_the_network_would(size, ratio):
    frame = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    expected = rescale(to_floats([frame]), ratio)[0].numpy()
    assert abs(shrink(frame, ratio) - expected).max() < 1e-4


def test_a_composite_is_the_formula():
    rng = np.random.default_rng(0)
    fgr, scene = rng.integers(0, 256, (2, 20, 30, 3), np.uint8)
    pha = rng.choice(np.array([0, 1, 99, 254, 255], np.uint8), (20, 30))
    expected = scene + pha[..., None] / 255 * (fgr.astype(int) - scene)
    assert abs(composite((fgr, pha), scene) - expected).max() <= 0.51


def test_a_lean_networks_foreground_has_none_of_a_green_screen():
    network, ramp = MattingNetwork("tiny_lean"), torch.linspace(-7.5, 8.5, 64).clamp(0, 1)
    person, screen = (torch.tensor(x).view(1, 3, 1, 1) for x in ([0.6, 0.4, 0.3], [0, 0.7, 0.25]))
    alpha = ramp.expand(1, 1, 32, 64)
    frame = screen.lerp(person, alpha)
    # It knows the alpha, and nothing of the foreground.
    small = torch.nn.functional.avg_pool2d(alpha, 2)
    network.project_mat = torch.nn.Identity()
    network.refiner = FastGuidedFilter()
    fgr, pha = matte(network, frame, frame, torch.cat([0 * small.expand(-1, 3, -1, -1), small], 1))
    raw, ours = (((x - person) * pha).abs().amax() for x in (frame, fgr))
    assert ours < 0.25 * raw


def test_torch_exports_a_student_with_no_buffer_of_bytes():
    network = MattingNetwork("tiny_lean", frame_size=64).eval()
    assert "description" in network.state_dict()
    assert all(each.dtype != torch.uint8 for each in network.buffers())
