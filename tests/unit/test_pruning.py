"""Lean networks, and networks that inherit a wider one's weights."""

import pytest
import torch
from torch import nn

from mattekd.dataset.sources import synthetic
from mattekd.errors import MattekdError
from mattekd.inference import export_onnx
from mattekd.inference.in_torch import to_floats
from mattekd.inference.loading import load_predictor
from mattekd.model import MattingNetwork, load_network
from mattekd.model.transforms import pruning
from mattekd.model.transforms.least_squares import factorise
from mattekd.model.transforms.probing import patches, sampled
from mattekd.storage.weights import write_weights

CPU = torch.device("cpu")
THIN = {"decode4": 96, "decode3": 48, "decode2": 24, "decode1": 24, "decode0": 12, "refiner": 12}


def clips(count, seed):
    frames = to_floats(synthetic.example_clip((96, 64), 2 * count), CPU).unflatten(0, (count, 2))
    noise = torch.rand(count, 1, 3, 4, 6, generator=torch.Generator().manual_seed(seed))
    return frames.lerp(noise.repeat_interleave(16, 3).repeat_interleave(16, 4), 0.5)


@torch.no_grad()
def lively(variant):
    """A random network whose statistics fit its activations."""
    torch.manual_seed(0)
    network = MattingNetwork(variant)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    network(clips(8, 0), downsample_ratio=0.5)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_var.mul_(1.5).add_(0.01)  # Or it would blow up on other pictures.
    # An alpha that is clamped would hide every error.
    network.refiner.conv[-1].weight *= 0.3
    network.project_mat.conv.bias[3] = 0.5
    return network.eval()


@pytest.fixture(scope="module")
def teacher():
    return lively("mobilenetv3")


@torch.no_grad()
def error(student, teacher):
    ours, theirs = (
        each.eval()(clips(4, 2), downsample_ratio=0.75)[1] for each in (student, teacher)
    )
    return (ours - theirs).abs().mean().item()


def test_equal_widths_inherit_the_very_weights(teacher):
    student = MattingNetwork("mobilenetv3")
    pruning.inherit(student, teacher, clips(4, 1), 0.75)
    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("variant", "widths"),
    [
        ("mobilenetv3", THIN),
        ("mobilenetv3_lean", {"decode2": 32}),
        ("mobilenetv3", {"block3": 48, "block5": 80, "block16": 640, "hidden": 12}),
        pytest.param("resnet50", {"block1": 48, "block9": 128, **THIN}, marks=pytest.mark.slow),
    ],
)
def test_refitting_beats_slicing(variant, widths, teacher, monkeypatch):
    teacher = teacher if variant.startswith(teacher.variant) else lively(variant)
    refitted, sliced = (MattingNetwork(variant, widths=widths) for _ in range(2))
    pruning.inherit(refitted, teacher, clips(24, 1), 0.75)
    monkeypatch.setattr(pruning, "refit", lambda *_: None)
    pruning.inherit(sliced, teacher, clips(24, 1), 0.75)
    assert error(refitted, teacher) < 0.8 * error(sliced, teacher)


@pytest.mark.parametrize(
    ("widths", "quantize"),
    [({}, {"**": "w4"}), ({}, {"decoder": "w2"}), ({"gates": 16, "block12": 0}, None)],
)
def test_later_layers_make_up_for_rounding_and_dropping(widths, quantize, teacher, monkeypatch):
    fitted, plain = (MattingNetwork("mobilenetv3", widths=widths) for _ in range(2))
    for each in (fitted, plain):
        each.round(quantize)
    pruning.inherit(fitted, teacher, clips(24, 1), 0.75)
    monkeypatch.setattr(pruning, "refit", lambda *_: None)
    pruning.inherit(plain, teacher, clips(24, 1), 0.75)
    assert error(fitted, teacher) < 0.8 * error(plain, teacher)


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 0), "groups": 2},
        {"kernel_size": 5, "dilation": 2, "padding": 4, "groups": 4},
    ],
)
@pytest.mark.parametrize("frames", [2, 5000])
def test_sampled_patches_give_the_sampled_output(geometry, frames):
    layer, x = nn.Conv2d(4, 8, **geometry, bias=False), torch.randn(2, 4, 11, 14)
    read = patches(layer, x, frames)
    found = (layer.weight.view(layer.groups, -1, read.shape[1]) @ read).flatten(0, 1)
    torch.testing.assert_close(found, sampled(layer, layer(x), frames).transpose(0, 1).flatten(1))


def test_a_float_layer_that_sees_one_value_a_clip_is_not_refitted(teacher):
    student = MattingNetwork("mobilenetv3", widths={"block3": 48})
    pruning.inherit(student, teacher, clips(8, 1), 0.75)
    assert torch.equal(student.aspp.aspp2[1].weight, teacher.aspp.aspp2[1].weight)
    assert not torch.equal(student.aspp.aspp1[0].weight, teacher.aspp.aspp1[0].weight)


def test_channels_that_nothing_reads_are_the_ones_removed(teacher):
    teacher = MattingNetwork("mobilenetv3").eval()
    teacher.load_state_dict(lively("mobilenetv3").state_dict())
    teacher.decoder.decode0.conv[3].weight.data[:, ::2] = 0
    student = MattingNetwork("mobilenetv3", widths={"decode0": 8})
    kept = pruning.inherit(student, teacher, clips(8, 1), 0.75)
    assert kept["decoder.decode0.conv.0"].tolist() == list(range(1, 16, 2))
    assert error(student, teacher) < 1e-4


@pytest.mark.parametrize(
    ("variant", "widths", "cause"),
    [("mobilenetv3_small", {}, "cannot inherit"), ("mobilenetv3", {"decode1": 64}, "only 32")],
)
def test_a_student_that_cannot_inherit_is_refused(variant, widths, cause, teacher):
    with pytest.raises(MattekdError, match=cause):
        pruning.inherit(MattingNetwork(variant, widths=widths), teacher, clips(1, 1), 0.5)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("narrow", ["inputs", "reader"])
def test_a_squeeze_loses_nothing_if_few_directions_matter(narrow, seed):
    torch.manual_seed(seed)
    few, x, weight = (
        torch.randn(12, 4) @ torch.randn(4, 12),
        torch.rand(12, 500),
        torch.randn(6, 9, 12),
    )
    x, weight = (few @ x, weight) if narrow == "inputs" else (x, weight @ few)
    down, up = factorise(x.double() @ x.double().T / 500, weight.mT.unflatten(2, (3, 3)), 4)
    assert (weight @ up @ down @ x - weight @ x).norm() < 1e-3 * (weight @ x).norm()


def test_a_lean_teacher_hands_on_the_squeezed_channels_that_are_read():
    teacher = lively("mobilenetv3_lean")
    teacher.decoder.decode1.conv[0].weight.data[:, :16:2] = 0
    student = MattingNetwork("mobilenetv3_lean", widths={"squeeze1": 8})
    kept = pruning.inherit(student, teacher, clips(8, 1), 0.75)
    assert kept["decoder.decode1.squeeze"].tolist() == list(range(1, 16, 2))
    assert error(student, teacher) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize(("alpha", "shift"), [(1, 0), (0, 0.25)])
def test_a_lean_foreground_is_the_frame_where_solid_and_the_estimate_where_empty(alpha, shift):
    network = MattingNetwork("mobilenetv3_lean", "fast_guided_filter").eval()
    network.project_mat.conv.weight.zero_()
    network.project_mat.conv.bias.copy_(torch.tensor([0.25, 0.25, 0.25, 100 * alpha - 50]))
    src = torch.rand(1, 3, 64, 64) if alpha else torch.full((1, 3, 64, 64), 0.5)
    fgr = network(src, downsample_ratio=0.5)[0]
    torch.testing.assert_close(fgr[..., 8:-8, 8:-8], src[..., 8:-8, 8:-8] + shift)


@pytest.mark.parametrize("ratio", [1, 0.5])
def test_a_lean_network_gives_full_frames_at_odd_sizes(ratio):
    network, src = MattingNetwork("mobilenetv3_lean").eval(), torch.rand(1, 2, 3, 67, 45)
    fgr, pha, *_ = network(src, downsample_ratio=ratio)
    assert (fgr.shape, pha.shape) == (src.shape, (1, 2, 1, 67, 45))
    assert network(src, segmentation_pass=True)[0].shape == pha.shape


@pytest.mark.parametrize("outputs", ["all", "alpha"])
def test_a_lean_file_and_its_export_run_at_their_frame_size(outputs, teacher, tmp_path):
    student = MattingNetwork("mobilenetv3_lean", widths=THIN, frame_size=48)
    pruning.inherit(student, teacher, clips(8, 1), 0.5)
    student.refiner.box_filter.weight.data *= 1.01  # As if it had been trained.
    write_weights(tmp_path / "lean.pth", student.state_dict())
    export_onnx(tmp_path / "lean.pth", tmp_path / "lean.onnx", outputs=outputs)
    src = clips(1, 2)[0]
    expected = load_network(tmp_path / "lean.pth")(src[None], downsample_ratio=0.5)[1][0]
    for name in ("lean.pth", "lean.onnx"):
        pha = load_predictor(tmp_path / name, "cpu")(src, None)[1]
        torch.testing.assert_close(pha, expected, rtol=0, atol=1e-3)
