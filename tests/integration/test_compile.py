"""--compile. The quick tests run the captured graphs as they are; the slow ones generate code."""

import json
from functools import partial

import pytest
import torch

from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop
from mattekd.distill.terms.base import TERMS
from mattekd.errors import MattekdError
from mattekd.model import MattingNetwork
from mattekd.model.transforms import shared_norm
from mattekd.storage.weights import read_weights, write_weights
from mattekd.training.tasks.base import StepInfo
from mattekd.training.validation import validate
from tests.support import processes, tiny
from tests.support.jobs import relative_error, section
from tests.support.processes import metrics, train, with_job, zero


@pytest.fixture
def stand_ins():
    return {"mobilenetv3": "tiny", "bimobilenet": "tiny_binary"}


@pytest.fixture(autouse=True)
def _time_to_compile(monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE", 1200)
    yield
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are captured. They run as they are, with no code generated."""
    captured = []
    backend = lambda graph, _inputs: captured.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return captured


@pytest.fixture
def untied(tmp_path):
    """Binary weights with shifts. With none, many sums are 0 but for rounding, and signs flip."""
    network = MattingNetwork("tiny_binary")
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    write_weights(tmp_path / "untied.pth", network.state_dict())
    return {"model_variant": "bimobilenet", "checkpoint": tmp_path / "untied.pth"}


def step(job, crop=(48, 32), goes_on=False, slot=0, **info):
    current = job.plan.slots[slot][0]
    (request,) = job.plan.requests(job.state.progress, current)
    (batch,) = job.loader.load([request._replace(crop=Crop(*crop))])
    batches = [to_device(batch, job.cluster.device)]
    return job.learner.step(current, batches, StepInfo(**info), goes_on)


def first_step(job):
    result = step(job)
    assert not result.skipped
    return result.scalars | job.learner.engine.optimizer_state() | job.learner.engine.weights()


def assert_same_step(found, expected, tolerance):
    losses = ("train_lr", "distill_lr")
    assert len(section(expected, losses)) > 20
    torch.testing.assert_close(
        section(found, losses), section(expected, losses), rtol=tolerance, atol=1e-6
    )
    running = [{k: v for k, v in each.items() if "running" in k} for each in (found, expected)]
    assert relative_error(*running) < tolerance
    # After one step, Adam's first moment is a tenth of the gradient.
    assert (
        relative_error(section(found, "exp_avg/"), section(expected, "exp_avg/")) < 10 * tolerance
    )


def test_one_graph_gives_the_eager_losses(make_job, graphs):
    found, expected = (
        step(make_job(compile=flag, passes="matting")).scalars for flag in (True, False)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
def test_one_graph_for_each_network_gives_the_eager_step(make_job, distilling, untied, graphs):
    settings = {"disable_validation": False, **untied, **distilling}
    job = make_job(compile=True, **settings)
    assert job.settings.crop_shapes == "few"
    assert_same_step(first_step(job), first_step(make_job(**settings)), 1e-4)
    assert step(job, logged=True, pictured=True).images
    assert validate(job, interrupted=lambda: False).scores
    step(job, iteration=5, horizon=6)
    assert len(graphs) == 3  # The teacher, the student and the terms.


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
def test_nothing_is_compiled_once_each_shape_has_been_seen(make_job, distilling, graphs):
    job = make_job(compile=True, passes="matting", frame_size=48, lr=1e-4, **distilling)
    # With states and without, these are more than the 8 graphs after which torch would give up.
    crops = [(32, 32), (32, 48), (48, 32), (48, 48), (64, 32)]
    for _ in range(2):
        for crop in crops:
            assert not any(step(job, crop, goes_on).skipped for goes_on in (True, False))
        assert len(graphs) == (2 * 2 + 1) * len(crops)  # The terms see no states.


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
def test_the_taps_of_a_later_pass_leave_earlier_graphs_valid(make_job, distilling, graphs):
    terms = "{a: {kind: l2, taps: [f2], passes: [lr]}, b: {kind: l2, taps: [f3], passes: [hr]}}"
    job = make_job(compile=True, passes="matting", train_hr=True, distill_terms=terms, **distilling)
    for slot in (0, 1, 0, 1):
        assert len(section(step(job, (64, 64), slot=slot).scalars, "distill_")) == 1
    assert len(graphs) == 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["every term", "footage", "int8", "foundation"])
def test_each_kind_of_run_is_captured_whole(
    make_job, keyer, people, dinov2, tmp_path, graphs, case
):
    kinds = sorted(set(TERMS) - {"codebook", "segmentation"})
    footage = {"passes": "unlabeled", "unlabeled": people, "labels": tmp_path / "labels"}
    footage |= {"inherit": True, "widths": "{decode3: 6}", "frame_size": 48, "stream_length": 2}
    weighted = {"edge_weight": 1, "skip_mistakes": True}
    settings = {
        "every term": {"distill_terms": json.dumps(dict.fromkeys(kinds, weighted))},
        "footage": footage,
        "int8": {"quantize": "int8"},
        "foundation": {"foundation_teacher": dinov2, "teacher_checkpoint": None},
    }[case]
    settings = {"distill": True, "teacher_checkpoint": keyer, **settings}
    found, expected = (step(make_job(compile=flag, **settings)).scalars for flag in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    assert len(graphs) == 3  # The teacher, the student and the terms.


@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
def test_a_network_that_cannot_be_captured_is_named(make_job, distilling, graphs, monkeypatch):
    job = make_job(compile=True, **distilling)
    monkeypatch.setattr(tiny.Tiny, "forward", lambda _, x: print(x.shape))
    with pytest.raises(MattekdError, match="torch cannot compile the teacher 'matting': "):
        step(job)


def compare_shared_batchnorms(job):
    torch.manual_seed(0)
    x, gradient = torch.randn(2, 2, 2, 3, 5, 6)[job.cluster.rank] + job.cluster.rank
    given = [each.requires_grad_() for each in (x, torch.randn(3), torch.randn(3))]

    def run(norm):
        tracking = shared_norm.Tracking(torch.zeros(3), torch.ones(3), 0.3)
        y = norm(*given, tracking, 0.1, torch.distributed.group.WORLD)
        return y, *torch.autograd.grad(y, given, gradient), tracking.mean, tracking.variance

    torch.testing.assert_close(run(shared_norm._plain), run(shared_norm.normalise))


def test_the_compilers_shared_batchnorm_equals_the_eager_one(flags):
    with_job(compare_shared_batchnorms, flags(), ranks=2).succeed()


def save_first_step(job, path):
    torch.save(first_step(job), path.with_suffix(f".{job.cluster.rank}"))


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
@pytest.mark.parametrize(
    ("binary", "config", "ranks", "tolerance"),
    [(True, zero(0), 1, 1e-4), (False, zero(2, "fp16"), 2, 1e-2)],
    ids=["binary in fp32", "float in fp16 on two ranks"],
)
def test_generated_code_gives_the_eager_step(
    flags, distilling, untied, tmp_path, binary, config, ranks, tolerance
):
    settings = {"config": config, **distilling, **(untied if binary else {})}
    for name in ("eager", "compiled"):
        given = flags(compile=name == "compiled", **settings)
        with_job(save_first_step, given, tmp_path / name, ranks=ranks).succeed()
    for rank in range(ranks):
        found, expected = (read_weights(tmp_path / f"{n}.{rank}") for n in ("compiled", "eager"))
        assert_same_step(found, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["tiny"], indirect=True)
def test_a_compiled_run_resumes_without_the_compiler(flags, distilling, tmp_path):
    settings = {"passes": "matting", "resume": "auto", "config": zero(0, "autocast"), **distilling}
    train(flags(compile=True, max_steps=1, **settings)).succeed()
    assert "Resuming from" in train(flags(max_steps=2, **settings)).succeed()
    assert [line["step"] for line in metrics(tmp_path / "run")][-2:] == [0, 1]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"config": zero(3)}, "cannot follow ZeRO 3"),
        ({"activation_checkpointing": True}, "with --activation-checkpointing"),
        ({"crop_shapes": "published"}, "--crop-shapes published"),
        ({"passes": "fusion"}, "with --passes fusion"),
    ],
)
def test_what_cannot_be_compiled_is_refused(make_job, settings, named):
    with pytest.raises(MattekdError, match=named):
        make_job(compile=True, **settings)
