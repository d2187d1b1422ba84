"""--quantize, from the layers to the packed file, and fitting a student to a size."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from mattekd import MattekdError
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference import MattingStream, export_onnx
from mattekd.inference.in_torch import to_floats
from mattekd.model import MattingNetwork, load_network
from mattekd.model.plugged import build_network
from mattekd.model.quantize import LEVELS, bake, grid, quantize
from mattekd.model.transforms.narrowing import narrowed
from mattekd.model.transforms.pruning import inherit
from mattekd.model.transforms.rounding import round_together
from mattekd.storage.weights import write_weights
from mattekd.workflows.footage import budget
from tests.support import tiny, whole  # noqa: F401  (They register networks.)
from tests.support.jobs import assert_same_training, changed, iterate, latest
from tests.support.marks import slow
from tests.support.processes import train, zero
from tests.support.runs import run_here

MIXED = "{backbone: w4, aspp: w1.58, decoder: w2a8, decoder.decode0: w8, '**.hh': float}"


@pytest.mark.parametrize("levels", LEVELS.values())
def test_a_grid_has_its_levels_and_nearly_the_least_error(levels):
    weight = torch.randn(6, 40, 3, 3) * torch.logspace(-3, 1, 6).view(6, 1, 1, 1)
    codes, step = grid(weight, levels)
    assert set((codes + (levels - 1) / 2).unique().tolist()) <= set(range(levels))
    top, steps = (levels - 1) / 2, step * torch.linspace(0.5, 1.5, 41).view(-1, 1, 1, 1, 1)
    others = ((weight / steps + top).round().clamp(0, levels - 1) - top) * steps
    least = (others - weight).square().sum((2, 3, 4)).amin(0)
    assert ((codes * step - weight).square().sum((1, 2, 3)) <= 1.25 * least).all()
    assert not torch.mul(*grid(torch.zeros(2, 3, 1, 1), levels)).any()


def test_unread_inputs_do_not_narrow_a_grid():
    weight = torch.randn(8, 200, generator=torch.Generator().manual_seed(0))
    padded = torch.cat([weight, torch.zeros(8, 600)], dim=1)
    torch.testing.assert_close(grid(padded, 15)[1], grid(weight, 15)[1])


@pytest.mark.parametrize("levels", [2, 3, 4, 15])
@pytest.mark.parametrize("groups", [1, 3])
def test_errors_cancel_on_inputs_that_are_alike_and_the_layer_keeps_the_result(levels, groups):
    torch.manual_seed(levels)
    weight, mixing = torch.randn(groups, 16, 150), torch.randn(groups, 150, 20)
    seen, unseen = (
        mixing @ torch.randn(groups, 20, 900) + 0.3 * torch.randn(groups, 150, 900)
        for _ in range(2)
    )
    together = round_together(weight, seen @ seen.mT, levels)
    nearest, again = (
        torch.mul(*grid(x.flatten(0, 1), levels)).view(x.shape) for x in (weight, together)
    )
    assert ((together - weight) @ unseen).norm() < 0.7 * ((nearest - weight) @ unseen).norm()
    torch.testing.assert_close(again, together)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 8, 3, stride=2, dilation=2, groups=2, padding=2, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 8, 2, stride=2),
    ],
)
def test_a_layer_computes_with_rounded_weights_and_learns_float_ones(layer):
    network, x = nn.Sequential(layer), torch.randn(2, 4, 9, 9)
    keys, rounded = list(network.state_dict()), torch.mul(*grid(layer.weight, 3)).requires_grad_()
    expected = torch.func.functional_call(layer, {"weight": rounded}, x)
    quantize(network, {"0": "w1.58"})
    found = network(x)
    assert torch.equal(found, expected)
    pulls = zip((found, expected), (layer.weight, rounded), strict=True)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), w)[0] for y, w in pulls))
    assert list(network.state_dict()) == keys
    bake(network)
    assert torch.equal(network(x), expected)


def test_each_frames_activations_have_8_bits_of_their_own():
    network, x = nn.Sequential(nn.Conv2d(1, 1, 1)), torch.randn(2, 1, 64, 64)
    quantize(network, {"**": "w8a8"})
    x[1] *= 100
    assert all(200 < len(frame.unique()) <= 256 for frame in network(x))
    assert torch.equal(network(x)[:1], network(x[:1]))


@pytest.mark.parametrize(
    ("given", "message"),
    [("{nothing: w4}", "'nothing' matches no convolution"), ("{aspp: w3}", "must be .*'w4'")],
)
def test_a_wrong_scheme_is_named(make_job, given, message):
    with pytest.raises(MattekdError, match=message):
        make_job(model_variant="tiny", quantize=given)


@pytest.mark.parametrize("variant", ["tiny", "tiny_binary", "unet"])
def test_the_weights_say_how_they_are_rounded(cluster, flags, make_job, tmp_path, variant):
    given = {"model_variant": variant, "passes": "matting", "max_steps": 1}
    run_here(cluster, flags(**given, quantize="{'**': w4}", rounded_rate=0.07))
    weights, src = tmp_path / "run/ckpt/epoch-0.pth", torch.rand(1, 3, 64, 64)
    rounded, floats = load_network(weights), load_network(weights)
    floats.round(None)
    assert rounded.quantize == {"**": "w4"}
    assert not torch.equal(*(x(src, segmentation_pass=True)[0] for x in (rounded, floats)))
    job = make_job(run="next", **given, checkpoint=weights, rounded_rate=0.07)
    assert job.settings.quantize == {"**": "w4"}
    rates = {g.rate for name, g in job.learner.engine.groups.items() if name.endswith("15_levels")}
    assert list(rates) == [pytest.approx(0.01)]
    before = job.learner.engine.weights()
    iterate(job, 1)
    assert any(before[key].ndim == 4 for key in changed(before, job.learner.engine.weights()))


@pytest.mark.parametrize(
    ("stage", "precision"), [(2, "fp16"), slow(3, "bf16"), slow(0, "autocast")]
)
def test_a_rounded_run_resumes_to_the_bit_on_two_ranks(flags, keyer, tmp_path, stage, precision):
    given = {"model_variant": "tiny", "plugin": tiny.__file__, "quantize": MIXED, "resume": "auto"}
    given |= {"distill": True, "teacher_checkpoint": keyer, "inherit": True, "ema_decay": 0.9}
    given |= {"config": zero(stage, precision), "passes": "matting", "schedule_steps": 3}
    for run, last in (("whole", 3), ("parts", 1), ("parts", 3)):
        train(flags(run, **given, max_steps=last), ranks=2).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "parts")
    assert latest(tmp_path / "whole").state["skipped_steps"] < 3


@pytest.mark.parametrize("scheme", [*LEVELS, "w4a8"])
def test_the_export_is_plain_onnx_that_agrees_and_does_not_drift(keyer, tmp_path, scheme):
    network = load_network(keyer)
    network.round({"**": "w8", "decoder.decode[2-4]": scheme})
    write_weights(weights := tmp_path / "w.pth", network.state_dict())
    export_onnx(weights, file := tmp_path / "w.onnx")
    model = onnx.load(file)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert not any(
        x.data_type == x.FLOAT and len(x.dims) == 4 and np.prod(x.dims) > 36
        for x in model.graph.initializer
    )
    frames = [*example_clip((96, 64), 10)] * (30 if scheme == "w1.58" else 1)
    ours, theirs = (
        np.stack([stream.matte(frame)[1] for frame in frames]).astype(int)
        for stream in map(MattingStream, (file, weights))
    )
    assert np.ptp(theirs) > 100
    assert abs(ours - theirs)[-10:].mean() / 255 < (2e-3 if "a8" in scheme else 2e-4)


def test_a_weight_takes_its_bits_in_the_file():
    network = build_network("tiny", {"decode4": 128}).eval()
    count = network.get_parameter("decoder.decode4.gru.ih.0.weight").numel()
    cuts = {s: budget.Cuts({}, {"decoder.decode4.gru.ih": s}) for s in LEVELS}
    sizes = {s: budget.file_bytes(network, each) for s, each in cuts.items()}
    bits = [8 - 8 * (sizes["w8"] - size) / count for size in sizes.values()]
    assert bits == pytest.approx([1, 1.6, 2, 4, 8], abs=0.01)


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    network = MattingNetwork("mobilenetv3_small")
    clips = torch.stack([to_floats(example_clip((64, 64), 2, seed)) for seed in range(8)])
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum, layer.weight.data = 1, layer.weight.data * 0.3
    with torch.no_grad():
        network(clips, downsample_ratio=0.999)
    return network.eval(), clips


def test_narrow_gates_are_refitted_and_dropped_blocks_are_gone(small, tmp_path):
    teacher, clips = small
    widths = {"gates": 16, "block11": 0}
    student = MattingNetwork("mobilenetv3_small", widths=widths).eval()
    inherit(student, teacher, clips, 1)
    write_weights(tmp_path / "s.pth", student.state_dict())
    student = load_network(tmp_path / "s.pth")
    assert widths.items() <= student.widths.items()
    assert not any(key.startswith("backbone.features.11.") for key in student.state_dict())

    seen, gate = [], teacher.backbone.features[4].block[2]
    with gate.register_forward_pre_hook(lambda _, x: seen.append(x[0])), torch.no_grad():
        teacher(clips)
    fitted = narrowed(teacher, widths, clips[:, -1]).backbone.features[4].block[2]
    assert (gate.fc1.out_channels, fitted.fc1.out_channels) == (24, 16)
    exact, ours = gate._scale(seen[0]), fitted._scale(seen[0])
    assert (ours - exact).square().mean() < 0.5 * exact.var(0).mean()
    with pytest.raises(MattekdError, match="block4 must be 1 to"):
        MattingNetwork("mobilenetv3_small", widths={"block4": 0})


@pytest.mark.slow
def test_a_student_is_cut_to_a_size(small, tmp_path):
    student, clips = small
    with pytest.raises(MattekdError, match="05 is out of reach"):
        budget.check_within_reach(student, 0.05)
    cuts = budget.fit_to_size(student, clips, 0.45)
    small = MattingNetwork(student.variant, widths=cuts.widths, frame_size=64).eval()
    small.round(cuts.quantize)
    inherit(small, student, clips, 1)
    write_weights(tmp_path / "s.pth", small.state_dict())
    export_onnx(tmp_path / "s.pth", tmp_path / "s.onnx")
    assert 400_000 < (tmp_path / "s.onnx").stat().st_size <= 450_000
    assert any(0 < width < student.widths.get(name, 0) for name, width in cuts.widths.items())
    assert len(set(cuts.quantize.values())) > 2
