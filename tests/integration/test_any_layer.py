"""Networks drawn from a zoo of layers train as in a plain loop, and resume to the bit."""

import copy
import math
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from mattekd import MattekdError
from mattekd.model import MattingNetwork
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.storage.weights import load_strictly
from mattekd.training.tasks.base import StepInfo
from tests.support import zoo
from tests.support.jobs import assert_same_training, changed, learn, section, steps
from tests.support.processes import train, with_job, zero

slow = partial(pytest.param, marks=pytest.mark.slow)
RATE, DECAY, EMA = 0.002, 0.5, 0.5
SETTINGS = {"plugin": zoo.__file__, "passes": "matting", "crop_shapes": "few", "ema_decay": EMA}
# Adam would blow up the rounding errors of a gradient that is really zero.
SGD = {"optimizer": "sgd", "lr": RATE, "weight_decay": DECAY, "sync_bn": "off", **SETTINGS}
STATISTICS = ("running_mean", "running_var")
# torch's own refuses a CPU.
plain_sync_norm = mock.patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward)


def network_of(weights):
    return {key.removeprefix("network."): v for key, v in section(weights, "network.").items()}


def plain_step(network, optimizer, current, batch):
    """As under DDP, but that rank 0's value counts where `forward` has written a parameter."""
    for buffer in network.buffers():
        dist.broadcast(buffer, 0)
    optimizer.zero_grad()
    with plain_sync_norm:
        prediction = network.train().predict(current.source(batch))
    current.loss(prediction, batch)["total"].backward()
    for parameter in network.parameters():
        dist.broadcast(parameter.data, 0)
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
    optimizer.step()


def match_a_plain_loop(job, tolerance=2e-3):
    """Each tensor must end as in the plain loop, within a share of how far it has moved."""
    learner, engine = job.learner, job.learner.engine
    network = MattingNetwork(job.settings.model_variant)
    network.load_state_dict(start := network_of(engine.weights()))
    optimizer = torch.optim.SGD(network.parameters(), RATE, 0.9, weight_decay=DECAY)
    average = copy.deepcopy(start)
    averaged = {n for n, p in network.named_parameters(remove_duplicate=False) if p.requires_grad}
    for iteration, (current, (batch,)) in enumerate(steps(job, 3)):
        assert not learner.step(current, [batch], StepInfo(iteration)).skipped
        engine.end_iteration(iteration)
        learner._seed(iteration, current.name, 0)
        plain_step(network, optimizer, current, batch)
        for key, value in network.state_dict().items():
            moves = key in averaged or key.endswith(STATISTICS)
            share = 1 - min(EMA, (1 + iteration) / (10 + iteration))
            average[key] = average[key].lerp(value, share) if moves else value

    wrong = []
    for found, expected in (
        (network_of(engine.weights()), network.state_dict()),
        (network_of(engine.output_weights()), average),
    ):
        assert list(found) == list(expected)
        for key, value in expected.items():
            assert found[key].dtype == value.dtype, key
            error, moved = (
                (other.float() - value.float()).nan_to_num(0).norm()
                if other.isfinite().all()
                else 0
                for other in (found[key], start[key])
            )
            assert torch.equal(found[key].isfinite(), value.isfinite()), key
            if error > tolerance * moved + 1e-6:
                wrong.append(f"{key} is out by {error:.2g}, and has moved by {moved:.2g}")
    assert not wrong, "\n".join(wrong[:10])


@pytest.mark.parametrize(
    ("seed", "stage"),
    [(0, 0), (1, 2), (2, 3), *(slow(seed, (2, 3, 0)[seed % 3]) for seed in range(3, 9))],
)
def test_one_rank_matches_a_plain_loop(make_job, seed, stage):
    match_a_plain_loop(make_job(model_variant=f"zoo{seed}", config=zero(stage), **SGD))


@pytest.mark.parametrize("stage", [slow(0), 2, slow(3)])
def test_two_ranks_match_a_plain_loop(flags, stage):
    # In ZeRO 3, what the ranks write differently is made one before the backward pass, not after.
    variant = "zoo_alike" if stage == 3 else "zoo"
    given = flags(model_variant=variant, config=zero(stage), **SGD)
    with_job(match_a_plain_loop, given, ranks=2).succeed()


@pytest.mark.parametrize("stage", [0, slow(3)])
def test_activation_checkpointing_writes_each_buffer_once(make_job, monkeypatch, stage):
    # These write a parameter at every call, or draw from generators that torch does not rewind.
    names = [name for name in zoo.LAYERS if name not in ("frozen_counter", "dropping")]
    monkeypatch.setattr(zoo.Zoo, "names", names)
    given = {"model_variant": "zoo_empty", "activation_checkpointing": True, **SGD}
    match_a_plain_loop(make_job(config=zero(stage), **given))


@pytest.mark.parametrize(
    ("stage", "precision"),
    [
        (0, "fp16"),
        *(slow(stage, precision) for stage in (2, 3) for precision in ("fp16", "autocast")),
        *(slow(stage, "bf16") for stage in (0, 1, 3)),
    ],
)
def test_16_bits_keep_what_forward_writes(make_job, stage, precision):
    job, exact = (
        make_job(model_variant="zoo", config=config, **SGD | {"lr": 1e-4})
        for config in (zero(stage, precision), zero(0))
    )
    start = job.learner.engine.weights()
    for step in steps(job, 2):
        ours, theirs = job.learner.step(*step), exact.learner.step(*step)
        assert not ours.skipped
        assert float(ours.scalars["train_lr_total"]) == pytest.approx(
            float(theirs.scalars["train_lr_total"]), rel=0.05
        )
    found, expected = job.learner.engine.weights(), exact.learner.engine.weights()
    assert changed(start, found) >= {key for key in changed(start, expected) if "bias" not in key}
    for layer in ("initialised", "clipped", "frozen_counter", "observer", "unused", "norm_1d"):
        keys = [key for key in found if f".{layer}." in key]
        pair = ({key: each[key] for key in keys} for each in (found, expected))
        torch.testing.assert_close(*pair, rtol=0.03, atol=3e-3)
    # Nor has the rounded copy of any weight replaced its master.
    bias = found["network.backbone.stages.0.0.bias"] - expected["network.backbone.stages.0.0.bias"]
    assert bias.abs().max() < 1e-5


@pytest.mark.parametrize(
    ("ranks", "stage", "precision"),
    [
        (2, 0, "fp32"),
        *(slow(1, stage, "fp32") for stage in (0, 2, 3)),
        slow(2, 2, "fp16"),
        slow(2, 3, "bf16"),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(flags, tmp_path, ranks, stage, precision):
    given = {"model_variant": "zoo", "config": zero(stage, precision), "resume": "auto", **SETTINGS}
    for run, last in (("whole", 3), ("parts", 1), ("parts", 3)):
        train(flags(run, max_steps=last, **given), ranks=ranks).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "parts")


def share_statistics(job):
    rank, policy = job.cluster.rank, BatchNormPolicy(dist.group.WORLD)
    for name in (name for name in zoo.LAYERS if name.startswith("norm_")):
        torch.manual_seed(0)
        ours = copy.deepcopy(plain := zoo.LAYERS[name]().train())
        convert_batchnorm(ours, policy)
        for _ in range(2):
            x, pulled = torch.randn(2, 2, 3, zoo.WIDTH, 4, 6) + torch.arange(2).view(2, 1, 1, 1, 1)
            with plain_sync_norm:
                whole = plain(x.requires_grad_().flatten(0, 1)).view_as(x)
            own = ours(x[rank])
            torch.testing.assert_close(own, whole[rank])
            (by_own,), (by_whole,) = map(
                torch.autograd.grad, (own, whole), (x, x), (pulled[rank], pulled)
            )
            torch.testing.assert_close(by_own[rank], by_whole[rank])
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())

    drawn = []
    draw = lambda *_: drawn.extend([torch.rand(()).item(), random.random(), np.random.rand()])  # noqa: E731
    job.learner.task.network.backbone.register_forward_pre_hook(draw)
    for iteration, step in enumerate(steps(job, 2)):
        job.learner.step(*step, StepInfo(iteration))
    assert len({number for own in job.cluster.gather(drawn) for number in own}) == 2 * 2 * 3


def test_ranks_share_any_batchnorms_statistics_and_no_random_numbers(flags):
    with_job(share_statistics, flags(model_variant="zoo_empty", **SETTINGS), ranks=2).succeed()


@pytest.mark.parametrize("stage", [0, slow(2), slow(3)])
def test_a_nan_is_skipped_and_leaves_no_trace(make_job, monkeypatch, stage):
    monkeypatch.setattr(zoo.Zoo, "names", ["observer", "norm_1d", "instance_norm"])
    job = make_job(model_variant="zoo_empty", config=zero(stage), **SETTINGS)
    engine, (current, (batch,)) = job.learner.engine, next(steps(job, 1))
    before = engine.weights()
    assert job.learner.step(current, [batch | {"bgr": batch["bgr"] + math.nan}]).skipped
    assert changed(before, engine.weights()) == {"network.backbone.stages.0.observer.calls"}

    # With finite gradients, and none for the group's first parameter.
    prediction = job.learner.engine(
        partial(job.learner.task.network.predict, current.source(batch))
    )
    assert not learn(engine, prediction.pha.sum() + math.inf, ["backbone"]).applied


def test_state_that_is_no_tensor_is_refused_by_name(make_job, monkeypatch):
    monkeypatch.setattr(zoo.Unused, "get_extra_state", lambda _: {"calls": 0})
    monkeypatch.setattr(zoo.Unused, "set_extra_state", lambda *_: None)
    with pytest.raises(MattekdError, match=r"backbone\.first\._extra_state is not one"):
        make_job(model_variant="zoo_empty", **SETTINGS)


def use_another_layer_on_each_rank(job):
    stage = job.learner.task.network.backbone.stages[job.cluster.rank]
    stage[2].forward = lambda x: x
    with pytest.raises(MattekdError, match=r"some ranks have used network.backbone.stages.0.drop"):
        job.learner.step(*next(steps(job, 1)))


@pytest.mark.slow
def test_zero_names_a_layer_that_only_some_ranks_use(flags):
    given = flags(model_variant="zoo_twice", config=zero(2), **SGD)
    with_job(use_another_layer_on_each_rank, given, ranks=2).succeed()


def test_a_layer_may_resize_its_buffers_as_it_loads():
    class Resizing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("least", torch.zeros(0))

        def _load_from_state_dict(self, state, prefix, *more):
            self.least.resize_(state[f"{prefix}least"].shape)
            super()._load_from_state_dict(state, prefix, *more)

    load_strictly(layer := Resizing(), {"least": torch.ones(3)}, "")
    assert layer.least.tolist() == [1, 1, 1]
