"""The tuned paths give what the plain formulas give. benchmarks/speed times them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mattekd.distill.terms import Term
from mattekd.distill.terms.builtin import Standardized
from mattekd.model import MattingNetwork
from mattekd.model.blocks import layers, ops
from mattekd.model.blocks.binary import BinariseWeight
from mattekd.model.blocks.layers import LastReLU, PReLU, bconv
from tests.support.jobs import relative_error, section, steps
from tests.support.marks import slow
from tests.support.processes import zero


@pytest.fixture
def plain(monkeypatch):
    """Return a function that switches to the formulas that a compiler is given, unfused."""
    compiler = SimpleNamespace(is_compiling=lambda: True, is_exporting=lambda: False)
    compiling = SimpleNamespace(**vars(torch) | {"compiler": compiler})

    def switch():
        for module in (layers, ops):
            monkeypatch.setattr(module, "torch", compiling)
        monkeypatch.setattr(Standardized, "mean_error", Term.mean_error)

    return switch


@pytest.mark.parametrize("seed", range(8))
def test_layers_by_hand_equal_plain_autograd(plain, seed):
    torch.manual_seed(seed)
    inputs, outputs, height, width = torch.randint(1, 9, (4,)).tolist()
    conv = bconv(inputs + 1, outputs, 1 + 2 * (seed % 2), bias=seed < 4)
    unit = nn.Sequential(*conv, PReLU(outputs), *[LastReLU()] * (seed % 3 == 0)).double()
    # With values at 0 and at ±1, where the definition is particular.
    x = torch.randint(-4, 5, (2, height, width, inputs + 1)).movedim(-1, 1).double() / 2
    wanted = [x.requires_grad_(), *(p for p in unit.parameters() if p.requires_grad)]
    weights = torch.randn(2, outputs, height, width)

    def run():
        y = unit(x)
        return y, *torch.autograd.grad((y * weights).sum(), wanted)

    tuned = run()
    plain()
    torch.testing.assert_close(tuned, run())


@pytest.mark.parametrize("stage", [0, slow(3)])
def test_each_layers_distillation_loss_equals_the_unfused_one(make_job, distilling, plain, stage):
    def step(stage):
        job = make_job(model_variant="bimobilenet", config=zero(stage), **distilling)
        losses = section(job.learner.step(*next(steps(job, 1))).scalars, "distill_")
        return losses, section(job.learner.engine.optimizer_state(), "exp_avg/")

    losses, gradients = step(stage)
    plain()
    expected_losses, expected_gradients = step(0)
    assert len(losses) == 25
    torch.testing.assert_close(losses, expected_losses)
    assert 0 < relative_error(gradients, expected_gradients) < 1e-4


def test_a_weight_is_binarised_once_a_pass(monkeypatch):
    calls, apply = [], BinariseWeight.apply
    monkeypatch.setattr(
        BinariseWeight, "apply", lambda weight: calls.append(id(weight)) or apply(weight)
    )
    network = MattingNetwork("bimobilenet")
    for passes in (1, 2):
        network(torch.rand(1, 3, 3, 32, 32))
        assert len(calls) == passes * len(set(calls)) == passes * 71


def test_signs_are_kept_as_bytes():
    kept, unit = [], nn.Sequential(*bconv(4, 4, 3))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        unit(torch.randn(2, 4, 9, 9))
    large = {x.data_ptr(): x.dtype for x in kept if x.shape[-1] == 9}
    assert list(large.values()) == [torch.int8]


def test_a_binary_block_compiles_as_one_graph():
    block = MattingNetwork("bimobilenet").backbone.blocks()[2].double()
    x = torch.randn(2, 32, 9, 6).double()
    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(x), block(x))
