"""The real DeepSpeed engine on one rank, against plain PyTorch. See docs/deepspeed.md."""

import math

import deepspeed
import pytest
import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from mattekd import MattekdError
from mattekd.engine import trainable
from mattekd.inference.in_torch import load_for_use
from mattekd.model import MattingNetwork
from mattekd.model.parts import Mode
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.storage.weights import read_weights, write_weights
from mattekd.training.setup.networks import split_weights
from tests.support.jobs import changed, iterate, learn, relative_error, section, steps
from tests.support.marks import slow
from tests.support.processes import zero

IS_BATCHED = deepspeed.__version__ in trainable.TESTED_RELEASES
EVERY_PASS = {"train_hr": True, "learning_rate_refiner": 2e-4}
HALF = [(0, "fp16"), (2, "fp16"), (3, "fp16"), (0, "autocast"), (1, "autocast"), (3, "autocast")]
# The binary decoder's coarse matte gives a segmentation pass only a mask, which has no gradient.
MATTING_ONLY = ("refiner.", "project_mat.", "decoder.decode4.conv.")
UNUSED = {
    "lr": ("refiner.", "project_seg."),
    "hr": ("project_seg.",),
    "seg_video": MATTING_ONLY,
    "seg_image": MATTING_ONLY,
}


@pytest.fixture(autouse=True)
def _exact_on_a_gpu(cluster, monkeypatch):
    """The tolerances are those of fp32 in a fixed order, which a GPU must be asked for."""
    if cluster.on_gpu:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    if cluster.on_gpu:
        torch.use_deterministic_algorithms(False)


def network_weights(job):
    return split_weights(job.learner.engine.weights())[0]


def plain_loop(job, iterations, clipping=None):
    """Step the job and a plain copy of its network side by side, and return the copy's weights.

    The last bit of a norm depends on the order of its sum, and five iterations amplify that bit
    past 1e-5. So the engine's norm is checked against torch's at every step, and then clips both.
    """
    network = MattingNetwork(job.settings.model_variant)
    network.load_state_dict(network_weights(job))
    convert_batchnorm(network, BatchNormPolicy())
    network.to(job.cluster.device)
    decoder = [network.decoder, network.project_mat, network.project_seg]
    adam = torch.optim.Adam(
        [
            {"params": network.backbone.parameters(), "lr": 1e-4},
            {"params": network.aspp.parameters(), "lr": 2e-4},
            {"params": [p for part in decoder for p in part.parameters()], "lr": 2e-4},
            {"params": network.refiner.parameters(), "lr": 2e-4},
        ],
        fused=True,
    )
    for current, batches in steps(job, iterations):
        adam.zero_grad()
        for batch in batches:
            mode, ratio = current.call.mode, current.call.downsample_ratio
            options = (None,) * 4, ratio, mode is Mode.SEGMENTATION
            prediction = network.predict(current.source(batch), *options)
            (current.loss(prediction, batch)["total"] / len(batches)).backward()
        norm = job.learner.step(current, batches).scalars[f"grad_norm/{current.name}"]
        if clipping:
            gradients = [p.grad.double() for p in network.parameters() if p.grad is not None]
            assert clipping < norm
            assert float(norm) == pytest.approx(float(get_total_norm(gradients)), rel=1e-5)
            clip_grads_with_norm_(network.parameters(), clipping, norm)
        adam.step()
    return {key: value.cpu() for key, value in network.state_dict().items()}


@pytest.mark.parametrize(
    ("stage", "clipping"),  # A power of two: dividing by it is exact.
    [
        *((0, 0.25), (1, None), (2, 0.25), (3, None)),
        *(slow(0, None), slow(1, 0.25), slow(2, None), slow(3, 0.25)),
    ],
)
@pytest.mark.tiny
def test_five_iterations_match_a_plain_loop(make_job, stage, clipping):
    stated = {"gradient_clipping": clipping} if clipping else {}
    job = make_job(config=zero(stage, **stated), **EVERY_PASS)
    expected = plain_loop(job, 5, clipping)
    torch.testing.assert_close(network_weights(job), expected, rtol=0, atol=1e-5)


def test_the_real_network_matches_a_plain_loop(make_job):
    job = make_job(config=zero(3, gradient_clipping=0.25), **EVERY_PASS)
    expected = plain_loop(job, 2, 0.25)
    torch.testing.assert_close(network_weights(job), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.tiny
def test_a_clipped_gradient_is_the_gradient_over_its_norm(make_job, stage):
    moments = []
    for config in (zero(0), zero(stage, gradient_clipping=0.25)):
        job = make_job(config=config)
        norm = float(job.learner.step(*next(steps(job, 1))).scalars["grad_norm/lr"])
        moments.append(section(job.learner.engine.optimizer_state(), "exp_avg/"))
    assert norm > 2 * 0.25
    assert relative_error(moments[1], {k: v * 0.25 / norm for k, v in moments[0].items()}) < 1e-5


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.tiny
def test_accumulation_keeps_the_passes_apart(make_job, stage):
    job = make_job(config=zero(stage), gradient_accumulation_steps=2, **EVERY_PASS)
    expected = plain_loop(job, 1)
    torch.testing.assert_close(network_weights(job), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("stage", "more"), [(2, {}), (3, {"offload_param": {"device": "cpu"}})])
@pytest.mark.tiny
def test_offload_matches_a_plain_loop(make_job, stage, more):
    offload = {"stage": stage, "offload_optimizer": {"device": "cpu"}, **more}
    job = make_job(config={"zero_optimization": offload}, **EVERY_PASS)
    expected = plain_loop(job, 2)
    torch.testing.assert_close(network_weights(job), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("variant", "stage"),
    [("bimobilenet", 2), ("tiny", 0), slow("mobilenetv3", 0), slow("resnet50", 1)],
)
def test_a_pass_moves_just_what_it_uses(make_job, distilling, teacher, tmp_path, variant, stage):
    weights = MattingNetwork(variant).state_dict()
    if variant == "bimobilenet":
        # Untrained, every input of this Sign is above 1, where by definition it has no gradient.
        weights["aspp.aspp2.1.bias"].uniform_(-10, 0)
    write_weights(tmp_path / "start.pth", weights)
    settings = {"model_variant": variant, "checkpoint": tmp_path / "start.pth", **distilling}
    job = make_job(config=zero(stage), **settings, **EVERY_PASS)
    engine, student = job.learner.engine, job.learner.task
    names = {parameter: name for name, parameter in student.named_parameters()}
    places = {names[p]: f"{path}." for path, p in student.network.named_parameters()}
    for link in student.distiller.links:
        for parameter in student.distiller.adapters[link.key].parameters():
            places[names[parameter]] = f"{link.pair.student}."
    iterate(job, 1)  # Now every group has momentum, which would move it if it were not held.

    for current, batches in steps(job, 1):
        before = engine.weights() | engine.optimizer_state()
        job.learner.step(current, batches)
        moved = changed(before, engine.weights() | engine.optimizer_state())
        used = {n for n, place in places.items() if not place.startswith(UNUSED[current.name])}
        used -= {name for name in used if name.endswith("channel_threshold")}
        assert moved & places.keys() == used, current.name
        assert {key.partition("/")[2] for key in moved if "/network" in key} <= used

    frozen = job.learner.teachers.engines["matting"].module.network
    loaded = load_for_use(teacher).state_dict()  # Without its untrained refiner.
    assert not changed(loaded, {k: v.cpu() for k, v in frozen.state_dict().items()})
    assert not frozen.training
    assert all(p.grad is None and not p.requires_grad for p in frozen.parameters())


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (3, "fp32")])
@pytest.mark.tiny
def test_a_rate_of_zero_keeps_the_fp32_weights(make_job, teacher, stage, precision):
    rates = {f"learning_rate_{part}": 0 for part in ("backbone", "aspp", "decoder")}
    job = make_job(config=zero(stage, precision), checkpoint=teacher, **rates, **EVERY_PASS)
    iterate(job, 1)
    moved = changed(read_weights(teacher), network_weights(job))
    trained = {key for key in moved if "running" not in key and "tracked" not in key}
    assert trained == {f"refiner.{name}" for name, _ in MattingNetwork().refiner.named_parameters()}


@pytest.mark.parametrize(
    ("stage", "precision"),
    [
        *((0, "fp16"), (3, "fp16"), (1, "autocast"), (0, "bf16"), (1, "bf16")),
        *(slow(2, "fp16"), slow(0, "autocast"), slow(3, "autocast"), slow(3, "bf16")),
    ],
)
@pytest.mark.tiny
def test_16_bits_give_the_gradients_of_fp32(make_job, teacher, distilling, stage, precision):
    # With frozen statistics: on so few pixels, batch statistics would amplify every rounding.
    settings = {"checkpoint": teacher, "freeze_bn": True}
    distilling |= {"distill_weight": 0}
    exact, job = (
        make_job(**settings),
        make_job(config=zero(stage, precision), **settings, **distilling),
    )
    assert not changed(network_weights(job), read_weights(teacher))
    dtypes = []
    watched = job.learner.task.network.project_mat.conv
    watched.register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))

    step = next(steps(job, 1))
    ours, theirs = job.learner.step(*step), exact.learner.step(*step)

    assert dtypes == [torch.bfloat16 if precision == "bf16" else torch.float16]
    assert not ours.skipped
    for tag, tolerance in (("train_lr_total", 0.05), ("grad_norm/lr", 0.3)):
        assert float(ours.scalars[tag]) == pytest.approx(float(theirs.scalars[tag]), rel=tolerance)
    # Adam's first moment is a tenth of the gradient, so this checks the loss scale's round trip.
    moments = (
        section(j.learner.engine.optimizer_state(), "exp_avg/network.proj") for j in (job, exact)
    )
    assert relative_error(*moments) < 0.2
    assert {b.dtype for b in job.learner.task.buffers() if b.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize(("stage", "precision"), [(2, "fp16"), (1, "bf16"), slow(0, "autocast")])
def test_the_binary_network_learns_in_16_bits(make_job, distilling, stage, precision):
    config = zero(stage, precision)
    config.get("fp16", {})["initial_scale_power"] = 1
    job = make_job(model_variant="bimobilenet", config=config, passes="matting", **distilling)
    before = network_weights(job)
    assert not iterate(job, 1)[0].skipped
    assert "backbone.feature.1.binary_3x3.weight" in changed(before, network_weights(job))


@pytest.mark.parametrize(
    ("stage", "precision"), [(0, "fp16"), (0, "bf16"), (1, "fp32"), (2, "fp16")]
)
@pytest.mark.skipif(not IS_BATCHED, reason="This release of DeepSpeed takes its own step.")
@pytest.mark.tiny
def test_the_batched_step_is_deepspeeds_to_the_bit(make_job, monkeypatch, stage, precision):
    def train():
        job = make_job(config=zero(stage, precision, gradient_clipping=0.25))
        results, engine = iterate(job, 1), job.learner.engine
        assert not any(result.skipped for result in results)
        assert ("allreduce_and_copy" in vars(engine._engine)) == bool(trainable.TESTED_RELEASES)
        scalars = {tag: value for result in results for tag, value in result.scalars.items()}
        return engine.weights() | engine.optimizer_state() | scalars

    batched = train()
    monkeypatch.setattr(trainable, "TESTED_RELEASES", ())
    assert not changed(batched, train())


@pytest.mark.parametrize(("stage", "precision"), HALF)
@pytest.mark.tiny
def test_fp16_recovers_from_an_overflow(make_job, stage, precision):
    config = zero(stage, precision, gradient_clipping=0.25)
    config["fp16"]["initial_scale_power"] = 40
    job = make_job(config=config)
    engine, step = job.learner.engine, next(steps(job, 1))
    before = engine.weights() | engine.optimizer_state()

    assert job.learner.step(*step).skipped
    assert engine.loss_scale.value == 2**39
    assert not changed(before, engine.weights() | engine.optimizer_state())

    engine.loss_scale.load(engine.loss_scale.state() | {"scale": 4.0})
    assert not job.learner.step(*step).skipped
    assert engine.loss_scale.value == 4
    moments = section(engine.optimizer_state(), "exp_avg/")
    norm = torch.cat([moment.flatten() for moment in moments.values()]).norm()
    assert norm == pytest.approx(0.1 * 0.25, rel=0.01)  # Clipped after unscaling, not before.


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (2, "fp32"), (0, "bf16")])
@pytest.mark.parametrize("releases", [trainable.TESTED_RELEASES, ()], ids=["tested", "untested"])
@pytest.mark.tiny
def test_a_non_finite_loss_with_finite_gradients_is_skipped(
    make_job, monkeypatch, stage, precision, releases
):
    monkeypatch.setattr(trainable, "TESTED_RELEASES", releases)
    job = make_job(config=zero(stage, precision))
    engine, (current, (batch,)) = job.learner.engine, next(steps(job, 1))
    before = engine.optimizer_state()
    prediction = engine(lambda: job.learner.task.network.run(current.source(batch), current.call))
    loss = current.loss(prediction, batch)["total"] + math.inf
    assert not learn(engine, loss, ["backbone", "decoder"]).applied
    assert not changed(before, engine.optimizer_state())


@pytest.mark.parametrize(
    ("stage", "passes"), [(3, {"passes": "matting"}), slow(0, EVERY_PASS), slow(3, EVERY_PASS)]
)
def test_activation_checkpointing_changes_nothing_but_memory(make_job, distilling, stage, passes):
    def train(**settings):
        job = make_job(
            model_variant="bimobilenet", config=zero(stage), **distilling, **passes, **settings
        )
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            iterate(job, 1)
        return job.learner.engine.weights(), sum(kept)

    (plain, plain_size), (recomputed, size) = train(), train(activation_checkpointing=True)
    assert not changed(plain, recomputed)
    assert size < plain_size / 3


@pytest.mark.tiny
def test_frozen_batchnorm_keeps_its_statistics(make_job, teacher):
    job = make_job(checkpoint=teacher, freeze_bn=True)
    iterate(job, 1)
    moved = changed(read_weights(teacher), network_weights(job))
    assert "decoder.decode0.conv.1.weight" in moved
    assert not [key for key in moved if "running" in key or "tracked" in key]


@pytest.mark.parametrize("config", [zero(3), zero(2), zero(0, "bf16")], ids=["3", "2", "bf16"])
@pytest.mark.tiny
def test_the_teacher_has_a_config_of_its_own(make_job, flags, distilling, tmp_path, config):
    flags("teacher", config=config)
    job = make_job(
        config=zero(1), teacher_deepspeed_config=tmp_path / "teacher/ds.json", **distilling
    )
    teacher = job.learner.teachers.engines["matting"]
    assert teacher.zero_optimization_stage() == (3 if config == zero(3) else 0)
    assert teacher.bfloat16_enabled() == ("bf16" in config)
    assert all(math.isfinite(v) for outcome in iterate(job, 1) for v in outcome.scalars.values())


@pytest.mark.tiny
def test_the_json_optimizer_is_honoured(make_job):
    params = {"lr": "auto", "betas": [0.5, 0.9], "weight_decay": 100}
    job = make_job(config={"optimizer": {"type": "AdamW", "params": params}})
    key = "decoder.decode0.conv.1.weight"  # It starts at 1.
    outcome = job.learner.step(*next(steps(job, 1)))
    assert (network_weights(job)[key] - (1 - 100 * 2e-4)).abs().max() <= 2.1e-4
    moments = section(job.learner.engine.optimizer_state(), "exp_avg/").values()
    norm = torch.cat([moment.flatten() for moment in moments]).norm()
    assert norm == pytest.approx(0.5 * float(outcome.scalars["grad_norm/lr"]), rel=1e-3)


@pytest.mark.parametrize("name", ["torch_autocast_z0_gradscaler", "torch_autocast_gradscaler"])
@pytest.mark.tiny
def test_a_name_that_deepspeed_has_dropped_stops_the_start(make_job, monkeypatch, name):
    initialize = deepspeed.initialize

    def renamed(**arguments):
        engine, *rest = initialize(**arguments)
        for owner in (engine, engine.optimizer):
            vars(owner).pop(name, None)
        return engine, *rest

    monkeypatch.setattr(deepspeed, "initialize", renamed)
    with pytest.raises(MattekdError, match=f"has no '{name}'.*pip install deepspeed=="):
        make_job(config=zero(1, "autocast"))


@pytest.mark.tiny
def test_the_unused_shared_memory_op_is_not_built(make_job):
    make_job()
    assert deepspeed.comm.comm.cdb.shm_comm_op is None
