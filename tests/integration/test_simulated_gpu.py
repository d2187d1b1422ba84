"""What only a GPU runs, on a simulated one. See tests/support/simulated_gpu."""

import math
import os
import sys
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch.nn.modules._functions import SyncBatchNorm

from mattekd import cli
from mattekd.engine.runtime import DEEPSPEED_VERSION, TESTED_RELEASES
from mattekd.model.transforms import shared_norm
from mattekd.training.checks.dry_run import dry_run
from mattekd.training.distributed.cluster import _groups
from mattekd.training.passes.matting import MattingPass
from mattekd.training.reporting.monitor import Monitor
from tests.support import processes, tiny
from tests.support.footage_recipe import LAYERS, LONG_FIRST, footage_settings
from tests.support.jobs import assert_same_training, changed, iterate, latest, steps
from tests.support.marks import slow
from tests.support.processes import PATIENCE, ROOT, metrics, zero
from tests.support.simulated_gpu import counts

Ranks = partial(processes.Ranks, simulated_gpu=True)
with_job = partial(processes.with_job, simulated_gpu=True)
pytestmark = pytest.mark.usefixtures("simulation")
EVERY_PASS = {"train_hr": True, "learning_rate_refiner": 2e-4}


def _on_the_gpu(words):
    cli.main(words)
    assert counts.calls["convolution"]


def train(flags, **options):
    return Ranks(_on_the_gpu, ["train", *flags], **options)


def logged(run):
    return {tag: value for row in metrics(run) for tag, value in row.items()}


@pytest.mark.parametrize("validating", [False, slow(True)])
def test_every_pass_distils_as_on_a_cpu(flags, keyer, tmp_path, validating):
    given = {"model_variant": "tiny", "distill": True, "teacher_checkpoint": keyer, **EVERY_PASS}
    given |= {"max_steps": 1, "disable_validation": not validating, "plugin": tiny.__file__}
    train(flags("gpu", **given)).succeed()
    assert latest(tmp_path / "gpu").state["settings"]["crop_shapes"] == "few"
    processes.train(flags("cpu", **given, crop_shapes="few")).succeed()
    ours, theirs = logged(tmp_path / "gpu"), logged(tmp_path / "cpu")
    compared = [tag for tag in theirs if tag.startswith(("train_", "distill_", "valid_", "grad_"))]
    assert {"train_hr_total", "grad_norm/lr"} <= set(compared)
    assert ("valid_pha_mad" in compared) == validating
    for tag in compared:
        assert ours[tag] == pytest.approx(theirs[tag], rel=0.01, abs=1e-5), tag


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", sorted(path.name for path in (ROOT / "ds_configs").iterdir()))
def test_a_shipped_config_distils_and_validates(flags, keyer, tmp_path, config, ranks):
    given = {"deepspeed_config": ROOT / "ds_configs" / config, "disable_validation": False}
    given |= {"model_variant": "tiny_binary", "plugin": tiny.__file__, "ema_decay": 0.9}
    given |= {"distill": True, "teacher_checkpoint": keyer, "max_steps": 1}
    train(flags(**given), ranks=ranks).succeed()
    assert math.isfinite(logged(tmp_path / "run")["valid_pha_mad"])


@pytest.fixture
def recipe(keyer, people, tmp_path):
    given = {"distill": True, "distill_terms": LAYERS, "ema_decay": 0.9, "plugin": tiny.__file__}
    return (
        footage_settings(keyer, people, tmp_path) | given | {"resume": "auto", "seed": LONG_FIRST}
    )


def test_a_teacher_labels_on_the_gpu_and_then_hands_on_its_weights(flags, recipe, tmp_path):
    assert "Refitting" in train(flags(**recipe, max_steps=1)).succeed()
    assert logged(tmp_path / "run")["train_unlabeled_distill"] > 0


@pytest.mark.slow
def test_the_footage_recipe_validates_and_resumes_on_two_ranks(flags, recipe, tmp_path):
    recipe |= {"config": zero(2, "fp16"), "quantize": "int8"}
    train(flags(**recipe, max_steps=1), ranks=2).succeed()
    output = train(flags(**recipe, max_steps=2, disable_validation=False), ranks=2).succeed()
    assert "Resuming" in output
    assert logged(tmp_path / "run")["skipped_steps"] == 0
    assert math.isfinite(logged(tmp_path / "run")["valid_clips_pha_dtssd"])


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 2)])
def test_the_footage_recipe_resumes_to_the_bit(flags, recipe, tmp_path, ranks, stage):
    recipe |= {"config": zero(stage, "fp16")}
    train(flags("whole", **recipe, max_steps=3, disable_validation=False), ranks=ranks).succeed()
    for last in (2, 3):
        train(flags("parts", **recipe, max_steps=last), ranks=ranks).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(("precision", "levels"), [("fp32", 1), ("fp16", 3), slow("bf16", 24)])
def test_infer_takes_the_gpu_and_gives_the_mattes_of_a_cpu(
    keyer, people, tmp_path, precision, levels
):
    def words(folder):
        given = ["infer", "--checkpoint", keyer, "--input-source", people / "0.mp4"]
        given += ["--output-alpha", tmp_path / folder, "--output-type", "png_sequence"]
        return list(map(str, [*given, "--plugin", tiny.__file__, "--downsample-ratio", 0.5]))

    Ranks(_on_the_gpu, [*words("gpu"), f"--precision={precision}"]).succeed()
    processes.Ranks(cli.main, words("cpu")).succeed()
    ours, theirs = (
        np.stack([Image.open(path) for path in sorted((tmp_path / name).iterdir())]).astype(int)
        for name in ("gpu", "cpu")
    )
    assert len(ours) == 12
    assert np.ptp(theirs) > 100
    assert np.abs(ours - theirs).max() <= levels
    assert precision == "fp32" or (ours != theirs).any()


def _count_a_step(job):
    engine, monitor = job.learner.engine._engine, Monitor(job)
    step, calls = engine.step, []

    def counted_step():
        counts.calls.clear()
        step()
        calls.append(counts.calls.copy())

    engine.step = counted_step
    engine.tput_timer.start_step = 0  # Otherwise a timer would only wait from the third step on.
    counts.waits.clear()
    current, batches = next(steps(job, 1))
    with monitor.timing(logged=False):
        result = job.learner.step(current, batches)
    print("waits", counts.waits, "calls", calls[0].total())
    assert not result.skipped
    assert 1 <= counts.waits.total() <= 3, counts.waits
    assert calls[0]["_fused_adam_"]
    assert calls[0].total() <= 300, calls

    counts.waits.clear()
    with monitor.timing(logged=True):
        monitor.count({current: result})
    assert monitor.losses({current: result}) | monitor.health({})
    print("logging", counts.waits)
    assert counts.waits.total() <= 4, counts.waits


@pytest.mark.skipif(
    DEEPSPEED_VERSION not in TESTED_RELEASES, reason="DeepSpeed takes its own step."
)
@pytest.mark.parametrize("stage", [slow(0), 2])
@pytest.mark.parametrize(("variant", "frames"), [("tiny_binary", 2), slow("bimobilenet", 15)])
def test_a_step_seldom_waits_and_its_optimizer_makes_few_calls(
    flags, request, stage, variant, frames
):
    teacher = request.getfixturevalue("teacher" if variant == "bimobilenet" else "keyer")
    config = zero(stage, "fp16", gradient_clipping=0.25)
    config["fp16"]["initial_scale_power"] = 0
    given = {"model_variant": variant, "seq_length_lr": frames, "passes": "matting"}
    given |= {"config": config, "distill": True, "teacher_checkpoint": teacher}
    print(with_job(_count_a_step, flags(**given)).succeed())


def _compare_shared_batchnorms(job):
    torch.manual_seed(0)
    rank, group = job.cluster.rank, dist.group.WORLD
    x, gradient = (torch.randn(4, 3, 5, 6) * torch.arange(1, 5).view(4, 1, 1, 1) + 2 for _ in "xg")
    weight, bias = torch.randn(2, 3)

    def run(norm, device, part):
        given = [each.to(device).requires_grad_() for each in (x[part], weight + 0, bias + 0)]
        running = torch.zeros(3, device=device), torch.ones(3, device=device)
        y, pulled = norm(*given, *running), gradient[part].to(device)
        by_x, *by_affine = torch.autograd.grad(y, given, pulled)
        for each in by_affine if y.is_cuda else ():
            dist.all_reduce(each)
        return [each.detach().cpu() for each in (y, by_x, *by_affine, *running)]

    def ours(x, weight, bias, *running):
        counts.waits.clear()
        y = shared_norm.normalise(x, weight, bias, shared_norm.Tracking(*running, 0.3), 0.1, group)
        assert not counts.waits
        return y

    whole = run(lambda x, w, b, *r: F.batch_norm(x, *r, w, b, True, 0.3, 0.1), "cpu", slice(4))
    own = slice(2 * rank, 2 * rank + 2)
    expected = [whole[0][own], whole[1][own], *whole[2:]]
    # torch's own layer shows that the simulated kernels mean what CUDA's do.
    for norm in (lambda *given: SyncBatchNorm.apply(*given, 0.1, 0.3, group, 2), ours):
        torch.testing.assert_close(run(norm, "cuda", own), expected, rtol=1e-4, atol=1e-5)


def test_shared_batchnorm_in_fused_kernels_equals_one_large_batch(flags):
    with_job(_compare_shared_batchnorms, flags(model_variant="tiny"), ranks=2).succeed()


def _spoil_one_gradient_on_the_last_rank(job):
    engine, step = job.learner.engine, next(steps(job, 1))
    parameter = job.learner.task.network.project_mat.conv.bias
    before = engine.weights() | engine.optimizer_state()
    for value in (math.inf, math.nan):
        added = value if job.cluster.rank == job.cluster.world_size - 1 else 0
        with parameter.register_hook(partial(torch.add, other=added)):
            assert job.learner.step(*step).skipped
    assert not changed(before, engine.weights() | engine.optimizer_state())
    assert not job.learner.step(*step).skipped


@pytest.mark.parametrize(
    ("stage", "precision", "offload"),
    [
        (2, "fp16", "none"),
        *(slow(stage, "fp16", "none") for stage in (0, 1, 3)),
        *(slow(stage, "fp16", "cpu") for stage in (2, 3)),
        slow(0, "bf16", "none"),
        slow(1, "bf16", "none"),
        slow(1, "autocast", "none"),
    ],
)
def test_all_ranks_skip_a_gradient_that_is_not_finite(flags, stage, precision, offload):
    config = zero(stage, precision)
    config["zero_optimization"]["offload_optimizer"] = {"device": offload}
    given = flags(model_variant="tiny", passes="matting", config=config, sync_bn="off")
    with_job(_spoil_one_gradient_on_the_last_rank, given, ranks=2).succeed()


def _train_without_kernels(flags):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with...")

    library = torch.library.Library("aten", "IMPL")
    library.impl("fill_.Scalar", refuse, "CUDA", allow_override=True)
    cli.main(["train", *flags])


def test_a_card_that_torch_has_no_kernels_for_is_an_error(flags):
    message = Ranks(_train_without_kernels, flags()).fail()
    assert "cannot use GPU 0: CUDA error: no kernel image is available. Install" in message


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="It needs a machine with no driver.")
def test_a_gpu_without_a_working_driver_is_an_error(flags, tmp_path):
    program = "import torch, mattekd.cli; torch.cuda.device_count = lambda: 1; mattekd.cli.main()"
    variables = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    words = sys.executable, "-c", program, "train", *flags(max_steps=1)
    process = processes.launch(*words, log=tmp_path / "log", env=variables)
    assert process.wait(PATIENCE) == 1
    assert "cannot use GPU 0: Found no NVIDIA driver" in (tmp_path / "log").read_text()


def _check_the_timeouts(job):
    limits = [group._get_backend(torch.device("cpu")).options._timeout for group in _groups()]
    # The default group, and those for messages, for BatchNorm and for DeepSpeed.
    assert limits == 4 * [timedelta(seconds=PATIENCE + 30)]
    assert dist.distributed_c10d._get_default_timeout("nccl") == limits[0]


def test_every_group_has_the_jobs_timeout(flags):
    with_job(_check_the_timeouts, flags(model_variant="tiny"), ranks=2).succeed()


def _watch_a_dry_run(job):
    step, skipped = job.learner.step, []
    job.learner.step = lambda *given: skipped.append((result := step(*given)).skipped) or result
    job.learner.engine.loss_scale._scaler.scale_factor = 2**20
    dry_run(job)
    # At scales of 2⁴⁰, 2²⁰ and 1, and then twice at the middling crop.
    assert skipped == [True, True, False, False, False]


def test_a_dry_run_times_a_whole_step_at_a_shape_that_it_has_seen(flags):
    config = zero(0, "fp16")
    config["fp16"]["initial_scale_power"] = 40
    given = flags(model_variant="tiny", passes="matting", config=config)
    with_job(_watch_a_dry_run, given).succeed()


def _plant_in_a_loss(job):
    loss = MattingPass.loss
    MattingPass.loss = lambda *a, **k: {"total": (loss(*a, **k)["total"] * torch.ones(1)).sum()}
    with pytest.raises(RuntimeError, match="on the same device"):
        iterate(job, 1)


def _plant_in_a_collective(job):
    assert job.cluster.any(os.environ["RANK"] == "1")  # The group for messages takes them.
    for group in (None, job.cluster.batchnorm_group("all")):
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.parametrize(("plant", "ranks"), [(_plant_in_a_loss, 1), (_plant_in_a_collective, 2)])
def test_a_planted_cpu_tensor_is_refused(flags, plant, ranks):
    with_job(plant, flags(model_variant="tiny", passes="matting"), ranks=ranks).succeed()
