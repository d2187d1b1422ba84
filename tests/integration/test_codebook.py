import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mattekd import MattekdError
from mattekd.distill import codebook
from mattekd.distill.codebook import modularity, one_in_each_cell, read_codebook
from mattekd.training.tasks import StepInfo
from tests.support.jobs import latest, steps
from tests.support.processes import metrics, train, with_job, zero

CODEBOOK = {"passes": "codebook", "codebook_size": 8, "codebook_cell": 1, "epoch_end": 99}


def plain_modularity(tokens, vectors):
    pairs = list(itertools.product(range(len(tokens)), repeat=2))
    affinity = {(i, j): max(tokens[i] @ tokens[j], 0) * (i != j) for i, j in pairs}
    degree = [sum(affinity[i, j] for j in range(len(tokens))) for i in range(len(tokens))]
    total, closeness = sum(degree), (tokens @ vectors.T).clamp(min=0)
    return sum(
        (affinity[i, j] - degree[i] * degree[j] / total)
        * torch.tanh(closeness[i] * closeness[j] / 0.1).max()
        / total
        for i, j in pairs
    )


@pytest.mark.parametrize("chunk", [1, 1 << 24])
def test_modularity_and_its_gradient_equal_the_definition(monkeypatch, chunk):
    monkeypatch.setattr(codebook, "_CHUNK_ELEMENTS", chunk)
    tokens = F.normalize(torch.randn(2, 7, 12, dtype=torch.float64), dim=2)
    vectors = F.normalize(torch.randn(5, 12, dtype=torch.float64), dim=1).requires_grad_()
    ours = modularity(tokens, vectors)
    expected = sum(plain_modularity(image, vectors) for image in tokens) / 2
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, vectors) for x in (ours, expected)))


def test_tokens_with_no_affinity_have_a_modularity_of_zero():
    assert modularity(torch.eye(3)[None], F.normalize(torch.rand(4, 3))) == 0


@pytest.mark.parametrize("seed", range(5))
def test_one_token_is_kept_from_each_cell(seed):
    places = torch.cartesian_prod(torch.arange(6), torch.arange(9)).T.view(1, 2, 6, 9)
    cells = (one_in_each_cell(places, 4, seed)[0] // 4).tolist()
    assert cells == [[row, column] for row in range(2) for column in range(3)]


def compare_ranks(job):
    start = job.learner.task.codebook.vectors.detach().clone()
    for number, step in enumerate(steps(job, 3)):
        job.learner.step(*step, StepInfo(number))
    first, second = job.cluster.gather(job.learner.task.codebook.vectors.detach())
    assert torch.equal(first, second)
    assert (first - start).abs().max() > 2e-3  # More than one step, at twice the rate of 1e-3.


@pytest.mark.tiny
def test_the_ranks_agree(flags, teacher):
    with_job(compare_ranks, flags(teacher_checkpoint=teacher, **CODEBOOK), ranks=2).succeed()


@pytest.mark.tiny
def test_a_codebook_is_trained_once_and_then_teaches(flags, make_job, dinov2, tmp_path):
    file = tmp_path / "concepts.npy"
    settings = {"foundation_teacher": dinov2, "codebook": file, "batch_size_per_gpu": 4, **CODEBOOK}
    settings |= {"config": zero(3), "max_steps": 30, "learning_rate_codebook": 0.01}
    train(flags(**settings), ranks=2).succeed()

    scores = [row["train_codebook_modularity"] for row in metrics(tmp_path / "run")]
    assert np.mean(scores[-10:]) > 2 * abs(np.mean(scores[:3]))
    assert metrics(tmp_path / "run")[0]["learning_rate/codebook"] == 0.02
    assert torch.equal(read_codebook(file), latest(tmp_path / "run").adapters["codebook.vectors"])
    assert np.load(file).shape == (8, 32)
    assert not list((tmp_path / "run/ckpt").glob("*.pth"))
    assert "is not trained again" in train(flags(**settings), ranks=2).succeed()

    job = make_job(
        distill=True, foundation_teacher=dinov2, distill_terms=f"{{codebook: {{file: '{file}'}}}}"
    )
    loss = job.learner.step(*next(steps(job, 1))).scalars["distill_lr/codebook/f4"]
    assert 0 < loss < 2 * math.log(8)


@pytest.mark.tiny
def test_concept_maps_have_one_colour_a_concept(make_job, teacher):
    job = make_job(teacher_checkpoint=teacher, codebook_tap="f2", **CODEBOOK)
    images = job.learner.step(*next(steps(job, 1)), StepInfo(pictured=True)).images
    maps = images["train_codebook_concepts"]
    assert maps.shape == images["train_codebook_true_src"].shape
    assert 1 < len(maps.movedim(2, -1).flatten(0, -2).unique(dim=0)) <= 8


@pytest.mark.parametrize(
    "content", [np.array([{"a": 1}]), np.ones(3), np.full((2, 2), np.nan), np.ones((2, 2), int)]
)
def test_a_file_that_is_no_codebook_is_refused(tmp_path, content):
    np.save(tmp_path / "bad.npy", content)
    with pytest.raises(MattekdError, match=r"bad\.npy is (damaged|not a codebook)"):
        read_codebook(tmp_path / "bad.npy")
