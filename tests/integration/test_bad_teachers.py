"""A teacher's NaN or overflow costs a sample, and a random refiner teaches nothing."""

import logging
import math
import re
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from mattekd import MattekdError
from mattekd.config.flags import parse_flags
from mattekd.distill.teachers.plugged import TEACHERS
from mattekd.inference.in_torch import load_for_use
from mattekd.model import MattingNetwork, load_network
from mattekd.model.parts import Call
from mattekd.storage.weights import read_weights, write_weights
from mattekd.training.bad_teachers import BadTeachers
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.job import build_job
from mattekd.training.setup.networks import split_weights
from mattekd.training.stages import run_stages
from tests.support import tiny  # noqa: F401  (Ranks register the architecture by it.)
from tests.support.jobs import changed, iterate, latest, relative_error, section, steps
from tests.support.processes import with_job, zero
from tests.support.simulated_gpu import counts

pytestmark = pytest.mark.parametrize("teacher", ["tiny"], indirect=True)


@pytest.fixture
def stand_ins():
    return {"mobilenetv3": "tiny"}


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mattekd"), "propagate", True)
    return caplog


def spoil(job, clip, value=math.nan):
    """Make the teacher fail on one clip of each batch, from its ASPP on."""

    def hook(_layer, _inputs, output):
        output.unflatten(0, (job.settings.batch_size_per_gpu, -1))[clip].fill_(value)

    network = job.learner.teachers.engines["matting"].module.network
    return network.aspp.register_forward_hook(hook)


def gradients(job):
    return section(job.learner.engine.optimizer_state(), "exp_avg/")


@pytest.mark.parametrize("labelled", ["by the teacher", "truly"])
@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_only_the_other_sample_is_learned_from(make_job, distilling, people, labelled, value):
    given = {"passes": "matting", "freeze_bn": True, **distilling}
    if labelled == "by the teacher":
        given |= {"passes": "unlabeled", "unlabeled": people}
    else:  # Then the true labels' gradient is as nothing beside the teacher's.
        given |= {"distill_weight": 1e6}
    both, alone = make_job(batch_size_per_gpu=2, **given), make_job(**given)
    current, (batch,) = next(steps(both, 1))
    with spoil(both, 0, value):
        result = both.learner.step(current, [batch])
    assert (result.skipped, result.teachers_failed) == (False, {"matting": [(0, 0)]})
    assert not alone.learner.step(current, [{k: v[1:] for k, v in batch.items()}]).teachers_failed
    assert relative_error({k: 2 * v for k, v in gradients(both).items()}, gradients(alone)) < 1e-3


def test_a_stream_goes_on_from_fresh_states(make_job, distilling):
    job = make_job(passes="matting", batch_size_per_gpu=2, **distilling)
    step = next(steps(job, 1))
    with spoil(job, 1):
        job.learner.step(*step, goes_on=True)
    for state in job.learner.carried.of("lr", 0)["teacher-matting"]:
        assert state[0].any()
        assert not state[1].any()
    assert not job.learner.step(*step).teachers_failed


def _overflow_on_the_last_rank(job):
    scale, last = job.learner.engine.loss_scale.value, job.cluster.world_size - 1
    current, batches = next(steps(job, 1))
    counts.waits.clear()
    with spoil(job, 1 if job.cluster.rank == last else slice(0), math.inf):
        result = job.learner.step(current, batches)
    if job.cluster.on_gpu:
        assert not re.search("distill|learner|teachers|tasks", str(counts.waits))
    assert (result.skipped, job.learner.engine.loss_scale.value) == (False, scale)
    BadTeachers(job).report(current, result)
    (request,) = job.plan.requests(job.state.progress, current)
    sample = job.plan.sets["lr"].describe(request.draws[1].sample)
    print(f"Expected on {job.cluster.broadcast(sample, last)}.")


@pytest.mark.parametrize(
    ("ranks", "stage", "gpu"), [(2, 3, False), pytest.param(1, 0, True, marks=pytest.mark.slow)]
)
def test_the_loss_scale_stays_and_rank_0_names_the_sample(
    flags, distilling, teacher, ranks, stage, gpu
):
    config = zero(stage, "fp16")
    config["fp16"]["initial_scale_power"] = 2
    given = flags(passes="matting", batch_size_per_gpu=2, config=config, **distilling)
    output = with_job(_overflow_on_the_last_rank, given, ranks=ranks, simulated_gpu=gpu).succeed()
    place = output.partition("Expected ")[2].splitlines()[0]
    (notice,) = (line for line in output.splitlines() if f"The teacher {teacher} gave" in line)
    assert f"at step 0, {place}" in notice
    assert "--teacher-deepspeed-config" in notice


@pytest.fixture
def broken(teacher, tmp_path):
    weights = read_weights(teacher)
    weights["aspp.aspp1.1.running_var"] -= 1e6
    write_weights(tmp_path / "broken.pth", weights)
    return tmp_path / "broken.pth"


def test_a_teacher_that_always_fails_stops_the_run_saved(flags, cluster, broken, tmp_path):
    given = flags(distill=True, teacher_checkpoint=broken, max_skipped_steps=2, max_steps=5)
    with pytest.raises(MattekdError, match=r"broken\.pth gave .* 2 times in a row"):
        run_stages(parse_flags(given), cluster, Stopper(cluster, [], None), lambda *_: None)
    saved = latest(tmp_path / "run")
    assert (saved.state["progress"]["step"], saved.state["skipped_steps"]) == (2, 0)
    assert all(value.isfinite().all() for value in saved.weights.values())


def test_it_hands_nothing_on_by_inheritance(make_job, broken):
    with pytest.raises(MattekdError, match=r"--inherit: The teacher .*broken\.pth gave"):
        make_job(inherit=True, teacher_checkpoint=broken, backbone_weights=None)


class FailsOnSomeCalls(nn.Module):
    def __init__(self, calls, factor):
        super().__init__()
        self.calls, self.factor, self.count = calls, factor, 0

    def forward(self, src):
        self.count += 1
        return torch.ones_like(src[:, :, :1]) * (self.factor if self.count in self.calls else 1)


@pytest.mark.parametrize("factor", [math.inf, 255])
def test_a_plugin_that_fails_once_costs_one_sample(make_job, people, monkeypatch, teacher, factor):
    monkeypatch.setitem(TEACHERS, "mine", lambda: FailsOnSomeCalls([2], factor))
    job = make_job(passes="unlabeled", unlabeled=people, teacher_checkpoint="mine")
    results = iterate(job, 2)
    assert [result.teachers_failed for result in results] == [{"matting": [(0, 0)]}, {}]
    assert [result.scalars["grad_norm/unlabeled"] > 0 for result in results] == [False, True]


def test_a_failure_is_not_stored_as_a_label(
    flags, cluster, people, monkeypatch, notices, teacher, tmp_path
):
    monkeypatch.setitem(TEACHERS, "mine", lambda: FailsOnSomeCalls([2], math.nan))
    given = {"passes": "unlabeled", "unlabeled": people, "labels": tmp_path / "labels"}
    settings, stored = parse_flags(flags(teacher_checkpoint="mine", **given))[None], []
    for _ in range(2):
        with ExitStack() as cleanup:
            iterate(build_job(settings, cluster, None, cleanup, lambda: False), 1)
        stored.append(len(list((tmp_path / "labels").rglob("*.zip"))))
        monkeypatch.setitem(TEACHERS, "mine", lambda: FailsOnSomeCalls([], 1))
    assert 0 < stored[0] == stored[1] - 1
    (notice,) = (line for line in notices.messages if "The teacher mine gave" in line)
    assert str(people) in notice


def test_a_teachers_untrained_refiner_gives_way_as_in_inference(make_job, distilling, teacher):
    job, src = make_job(train_hr=True, **distilling), torch.rand(1, 1, 3, 64, 64)
    assert not [link for link in job.learner.task.distiller.links if "refiner" in link.name]
    network = job.learner.teachers.engines["matting"].module.network
    found, expected = (n.run(src, Call.matting(0.5)).pha for n in (network, load_for_use(teacher)))
    torch.testing.assert_close(found, expected)


def test_an_untrained_refiner_is_not_inherited(make_job, teacher):
    # With the seed that made the teacher, the student's own random weights would be the same.
    job = make_job(inherit=True, teacher_checkpoint=teacher, backbone_weights=None, seed=7)
    ours, theirs = job.learner.task.network, load_network(teacher)
    assert torch.equal(ours.project_mat.conv.weight, theirs.project_mat.conv.weight)
    assert not torch.equal(ours.refiner.conv[0].weight, theirs.refiner.conv[0].weight)
    assert not ours.refiner.conv[-1].weight.any()


@pytest.mark.parametrize("rate", [None, 0])
@pytest.mark.parametrize("refining", [{"frame_size": 32}, {"train_hr": True}, "lean"])
def test_inference_runs_the_refiner_that_training_ran(
    make_job, distilling, stand_ins, tmp_path, refining, rate
):
    if refining == "lean":
        stand_ins["mobilenetv3"], refining = "tiny_lean", {}
    job = make_job(passes="matting", learning_rate_refiner=rate, **refining, **distilling)
    before = job.learner.engine.weights()
    iterate(job, 1)
    after, src = job.learner.engine.weights(), torch.rand(1, 1, 3, 64, 64)
    assert ("network.refiner.box_filter.weight" in changed(before, after)) == (rate is None)
    write_weights(tmp_path / "out.pth", weights := split_weights(after)[0])
    assert weights.keys() == MattingNetwork(job.settings.model_variant).state_dict().keys()
    expected = load_for_use(tmp_path / "out.pth").run(src, Call.matting(0.5)).pha
    torch.testing.assert_close(job.learner.predict(src, Call.matting(0.5)).pha, expected)


def test_another_teachers_adapters_are_not_picked_up(
    flags, make_job, cluster, distilling, keyer, tmp_path
):
    terms = {"distill_terms": "{l2: {taps: [f2], adapter: true}}", "passes": "matting"}
    given = parse_flags(flags(max_steps=1, **terms, **distilling))
    weights = run_stages(given, cluster, Stopper(cluster, [], None), lambda *_: None).weights
    for other in ({}, {"teacher_checkpoint": keyer}):
        task = make_job(checkpoint=weights, **terms, **distilling | other).learner.task
        loaded = split_weights(task.state_dict())[1]
        assert bool(changed(loaded, latest(tmp_path / "run").adapters)) == bool(other)
