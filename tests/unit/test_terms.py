"""Each distillation term against a value worked out with numpy, from its definition."""

import itertools
import math

import numpy as np
import pytest
import torch

from mattekd import MattekdError
from mattekd.config.terms import parse_terms
from mattekd.distill.distiller import matte_edges, same_size, weighted_mean
from mattekd.distill.terms.base import TERMS, build_term
from mattekd.distill.views import side_by_side, similarity

CLIPS, FRAMES, CHANNELS, HEIGHT, WIDTH = SHAPE = 2, 3, 4, 4, 6
CODEBOOK = np.random.default_rng(1).normal(size=(CHANNELS, CHANNELS))


def frames(*clips):
    """Yield each frame of each side as (C, places)."""
    return zip(*(x.reshape(CLIPS * FRAMES, CHANNELS, -1) for x in clips), strict=True)


def cos(a, b):
    return a @ b / math.sqrt((a @ a) * (b @ b))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def kl(p, q):
    return (p * np.log(p / q)).sum()


def standard(x):
    return (x - x.mean((1, 3, 4), keepdims=True)) / x.std((1, 3, 4), keepdims=True)


def standardized(s, t):
    places = itertools.product(range(CLIPS), range(CHANNELS))
    return [2 - 2 * np.corrcoef(s[b, :, c].ravel(), t[b, :, c].ravel())[0, 1] for b, c in places]


def attention(s, t):
    return [2 - 2 * cos((a**2).sum(0), (b**2).sum(0)) for a, b in frames(s, t)]


def channel_kl(s, t):
    rows = (pair for a, b in frames(s, t) for pair in zip(a, b, strict=True))
    return [16 * kl(softmax(theirs / 4), softmax(ours / 4)) for ours, theirs in rows]


def affinity(s, t):
    places = list(itertools.product(range(HEIGHT * WIDTH), repeat=2))
    return [
        (cos(a[:, i], a[:, j]) - cos(b[:, i], b[:, j])) ** 2
        for a, b in frames(s, t)
        for i, j in places
    ]


def segmentation(s, t):
    classes = ([softmax(np.array([x / 2, 0])) for x in side.ravel()] for side in (t, s))
    return [4 * kl(p, q) for p, q in zip(*classes, strict=True)]


def codebook(s, t):
    return [
        kl(softmax(np.array([cos(theirs, vector) for vector in CODEBOOK]) / 0.1), softmax(ours))
        for a, b in frames(s, t)
        for ours, theirs in zip(a.T, b.T, strict=True)
    ]


DEFINITIONS = {
    "l2": lambda s, t: (s - t) ** 2,
    "state": lambda s, t: (s - t) ** 2,
    "standardized": standardized,
    "cosine": lambda s, t: [
        1 - cos(*v) for a, b in frames(s, t) for v in zip(a.T, b.T, strict=True)
    ],
    "attention": attention,
    "channel_kl": channel_kl,
    "affinity": affinity,
    "alpha": lambda s, t: abs(s - t),
    "foreground": lambda s, t: [abs(s[:, :, c] - t[:, :, c]) * t[:, :, 3] for c in range(3)],
    "segmentation": segmentation,
    "temporal": lambda s, t: np.diff(standard(s) - standard(t), axis=1) ** 2,
    "codebook": codebook,
}


def term(kind, **keys):
    return build_term(*parse_terms({kind: keys}))


@pytest.mark.parametrize("kind", sorted(TERMS))
def test_a_term_equals_its_definition(kind, tmp_path):
    student, noise = np.random.default_rng(0).normal(size=(2, *SHAPE))
    teacher = 2 * (student + noise) + 1
    np.save(tmp_path / "codebook.npy", CODEBOOK)
    options = {"file": str(tmp_path / "codebook.npy")} if kind == "codebook" else {}
    error = term(kind, **options).error(*(torch.tensor(x).float() for x in (student, teacher)))
    expected = np.mean(DEFINITIONS[kind](student, teacher))
    assert error.mean().item() == pytest.approx(expected, rel=1e-4)
    assert error.shape[-2:] == (HEIGHT, WIDTH)


@pytest.mark.parametrize("kind", sorted(TERMS.keys() - {"codebook"}))
@pytest.mark.parametrize("scale", [0, 1, 300])
def test_no_error_is_negative_and_all_gradients_are_finite(kind, scale):
    student, teacher = scale * torch.rand(2, *SHAPE)
    error = term(kind).error(student.requires_grad_(), teacher)
    error.mean().backward()
    assert error.min() > -1e-3
    assert student.grad.isfinite().all()


@pytest.mark.parametrize("shape", [SHAPE, (2, 3, 5, 1, 1), (1, 1, 3, 2, 1)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 300])
def test_the_fused_mean_of_standardised_errors_has_the_maps_value_and_gradient(shape, scale):
    student, teacher = scale * torch.rand(2, *shape, dtype=torch.float64) + 5
    standardized = term("standardized")
    fused = standardized.mean_error(student.requires_grad_(), teacher)
    plain = standardized.error(student, teacher).mean()
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, student) for x in (fused, plain)))


def test_affinity_pools_large_maps():
    assert term("affinity", side="2").error(*torch.rand(2, *SHAPE)).shape == (2, 3, 4, 2, 2)


def test_edges_are_where_alpha_is_soft_or_changes():
    row = torch.tensor([0, 0, 0, 1, 1, 1, 1, 0.5, 0.5, 0.5]).view(1, 1, 1, 1, -1)
    assert matte_edges(row).flatten().tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 1, 1]


def test_edge_weighting_counts_a_cell_that_touches_the_edge_more():
    error = torch.tensor([1.0, 2, 6]).view(1, 1, 1, 1, 3)
    edges = torch.tensor([[1.0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1]]).view(1, 2, 1, 1, 6)
    assert weighted_mean(error, edges, 3) == pytest.approx((1 + 2 + 4 * 6) / 6)
    assert weighted_mean(error, edges, 0) == 3


def test_the_larger_map_is_averaged_down():
    large = torch.arange(4.0).view(1, 1, 1, 2, 2)
    assert [x.item() for x in same_size(torch.ones(1, 1, 1, 1, 1), large)] == [1, 1.5]


@pytest.mark.parametrize(
    ("share", "weight"), [(0, 2), (0.2, 2), (0.3, 3), (0.4, 4), (0.7, 1), (0.8, 0), (1.5, 0)]
)
def test_a_schedule_joins_its_points_with_lines(share, weight):
    schedule = {"0.8": "0", "0.2": "1", "0.4": "2"}
    (spec,) = parse_terms({"l2": {"weight": "2", "schedule": schedule}})
    assert spec.weight_at(share) == pytest.approx(weight)


def test_similarity_is_blind_to_a_rotation_of_the_channels():
    student, other = torch.randn(2, 2, 3, 4, 16, 16)
    rotation = torch.linalg.qr(torch.randn(9, 4)).Q
    teacher = 5 * torch.einsum("dc,btchw->btdhw", rotation, student) + 1
    assert similarity(student, teacher) == pytest.approx(1, abs=1e-4)
    assert similarity(student, other) < 0.02
    above, below = side_by_side([(student, teacher)])
    assert (above - below).abs().mean() < 0.2 < (above - 1 + below).abs().mean()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"a": {"kind": "standardised"}}, "Did you mean 'standardized'"),
        ({"l2": {"wieght": "1"}}, "Did you mean 'weight'"),
        ({"l2": {"weight": "-1"}}, "term 'l2': weight must be at least 0"),
        ({"l2": {"weight": None}}, "weight is empty"),
        ({"l2": "1"}, "'l2' must be a mapping"),
        ({"a/b": None}, "made of letters"),
        ({"l2": {"taps": []}}, "taps is empty"),
        ({"l2": {"passes": ["mating"]}}, "Did you mean 'matting'"),
        ({"l2": {"schedule": "cosine"}}, "schedule must be a mapping"),
        ({"l2": {"schedule": {"500": "0"}}}, "from 0 to 1"),
        ({"channel_kl": {"temperature": "0"}}, "temperature must be above 0"),
        ({"codebook": {"file": "nowhere.npy"}}, "Cannot read nowhere.npy"),
    ],
)
def test_bad_terms(terms, message):
    with pytest.raises(MattekdError, match=message):
        build_term(*parse_terms(terms))
