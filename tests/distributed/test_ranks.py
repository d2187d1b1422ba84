"""Several ranks against one."""

import math
from functools import partial

import pytest
import torch

from mattekd.storage.weights import read_weights
from mattekd.training.validation import validate
from tests.support.jobs import changed, relative_error, section, steps
from tests.support.processes import with_job, zero


def take_a_step(job, folder):
    outcome = job.learner.step(*next(steps(job, 1)))
    engine = job.learner.engine
    state = engine.weights() | engine.optimizer_state() | outcome.scalars
    torch.save({k: v.cpu() for k, v in state.items()}, folder / f"{job.cluster.rank}.pth")
    job.learner.statistics.take_from_first_rank()
    first, *others = job.cluster.gather([b.tolist() for b in job.learner.task.buffers()])
    assert all(other == first for other in others)


def statistics(state, kind="running"):
    return {key: value for key, value in state.items() if kind in key}


@pytest.mark.parametrize(
    ("stage", "more"), [(0, {}), (2, {"activation_checkpointing": True}), (3, {})], ids=str
)
@pytest.mark.tiny
def test_two_ranks_with_a_clip_each_match_one_rank_with_two(
    flags, make_job, distilling, tmp_path, stage, more
):
    settings = {"resolution_lr": 128, "bn_momentum": 1, **distilling}
    with_job(
        take_a_step, flags(config=zero(stage), **settings, **more), tmp_path, ranks=2
    ).succeed()
    ranks = [read_weights(tmp_path / f"{rank}.pth") for rank in range(2)]
    take_a_step(make_job(batch_size_per_gpu=2, **settings), tmp_path)
    alone = read_weights(tmp_path / "0.pth")

    for tag in section(alone, "train_lr"):
        torch.testing.assert_close(
            (ranks[0][tag] + ranks[1][tag]) / 2, alone[tag], rtol=1e-4, atol=0
        )
    # After one step, Adam's first moment is a tenth of the gradient.
    assert relative_error(section(ranks[0], "exp_avg/"), section(alone, "exp_avg/")) < 1e-4
    for kind in ("running_mean", "running_var"):
        assert relative_error(statistics(ranks[0], kind), statistics(alone, kind)) < 1e-4
    assert not changed(section(ranks[0], "network"), section(ranks[1], "network"))


def two_nodes(rank):
    return {"LOCAL_RANK": rank % 2, "GROUP_RANK": rank // 2}


@pytest.mark.parametrize(("scope", "teams"), [("node", [0, 0, 2]), ("off", [0, 1, 2])])
@pytest.mark.tiny
def test_the_scope_of_batchnorm(flags, distilling, tmp_path, scope, teams):
    settings = flags(sync_bn=scope, model_variant="bimobilenet", **distilling)
    with_job(take_a_step, settings, tmp_path, ranks=3, environment=two_nodes).succeed()
    ranks = [read_weights(tmp_path / f"{rank}.pth") for rank in range(3)]
    shared = [statistics(state) for state in ranks]
    assert [[not changed(a, b) for b in shared].index(True) for a in shared] == teams
    assert not changed(section(ranks[0], "distiller"), section(ranks[2], "distiller"))


def save_scores(job, path):
    scores = validate(job, interrupted=lambda: False).scores
    torch.save(scores, path.with_suffix(f".{job.cluster.rank}"))


@pytest.mark.tiny
def test_uneven_validation_shares_count_each_sample_once(flags, make_job, teacher, tmp_path):
    settings = {"checkpoint": teacher, "disable_validation": False}
    whole = {"stage": 3, "stage3_param_persistence_threshold": 0}
    sharded = flags(config={"zero_optimization": whole}, **settings)
    with_job(save_scores, sharded, tmp_path / "scores", ranks=2).succeed()
    job = make_job(**settings)
    assert len(job.plan.sets["valid"]) == 3
    expected = validate(job, interrupted=lambda: False).scores
    for rank in range(2):
        assert torch.load(tmp_path / f"scores.{rank}") == pytest.approx(expected)


def spoil_one_rank(job):
    engine = job.learner.engine
    current, (batch,) = next(steps(job, 1))
    job.learner.step(current, [batch])
    bias = job.learner.task.network.project_mat.conv.bias
    for in_input, in_gradient in ((math.nan, 0), (0, math.inf)):
        if job.cluster.rank == 0:
            in_input = in_gradient = 0
        before = engine.weights() | engine.optimizer_state()
        with bias.register_hook(partial(torch.add, other=in_gradient)):
            assert job.learner.step(current, [batch | {"bgr": batch["bgr"] + in_input}]).skipped
        assert not changed(before, engine.weights() | engine.optimizer_state())
    assert not job.learner.step(current, [batch]).skipped
    assert all(value.isfinite().all() for value in engine.weights().values())


@pytest.mark.parametrize(
    ("stage", "precision", "scope"),
    [
        (0, "fp32", "global"),
        (0, "bf16", "off"),
        (1, "fp32", "off"),
        (2, "fp16", "off"),
        (3, "fp32", "off"),
    ],
)
@pytest.mark.tiny
def test_a_non_finite_value_on_one_rank_skips_the_step_on_all(flags, stage, precision, scope):
    settings = flags(config=zero(stage, precision), sync_bn=scope)
    with_job(spoil_one_rank, settings, ranks=2).succeed()
