import subprocess
import sys

import pytest
import torch
import torchvision

from mattekd import MattekdError
from mattekd.model import MattingNetwork
from mattekd.model.blocks.layers import BinaryConv2d, DilatedDepthwise, Sign
from mattekd.model.blocks.refiners import FastGuidedFilter
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from tests.parity import VARIANTS, seeded_network
from tests.parity.seeded import seeded_frames
from tests.support.jobs import changed
from tests.support.processes import ROOT


@pytest.fixture(scope="module", params=VARIANTS)
def network(request):
    return seeded_network(request.param, seed=5).requires_grad_(False)


def test_parameter_counts(network):
    counts = {"mobilenetv3": 3_748_633, "resnet50": 26_890_461, "bimobilenet": 4_265_293}
    assert sum(p.numel() for p in network.parameters()) == counts[network.variant]


@pytest.mark.parametrize("options", [(1, False), (0.75, False), (1, True)])
def test_each_clip_of_a_batch_gives_what_it_gives_alone(network, options):
    src = seeded_frames("src", (2, 2, 3, 64, 48), seed=3)
    together = network(src, *[None] * 4, *options)
    for clip in range(2):
        alone = network(src[clip : clip + 1], *[None] * 4, *options)
        torch.testing.assert_close([x[clip : clip + 1] for x in together], alone)


def test_frame_by_frame_gives_what_the_clip_gives(network):
    src = seeded_frames("src", (1, 2, 3, 33, 50), seed=4)
    fgr, pha, *last = network(src)
    rec = [torch.zeros(1, 1, 1, 1)] * 4
    for t in range(2):
        frame_fgr, frame_pha, *rec = network(src[:, t], *rec)
        torch.testing.assert_close((frame_fgr, frame_pha), (fgr[:, t], pha[:, t]))
    torch.testing.assert_close(rec, last)


@pytest.mark.parametrize("size", [(16, 16), (16, 48), (17, 31)])
def test_small_frames(network, size):
    fgr, pha, *rec = network(seeded_frames("src", (1, 1, 3, *size), seed=1))
    assert (fgr.shape[-3:], pha.shape[-3:]) == ((3, *size), (1, *size))
    assert rec[3].shape[-2:] == tuple(-(-side // 16) for side in size)
    assert pha.isfinite().all()


@pytest.mark.parametrize(("bias", "truth"), [(-50, 1), (50, 0), (-50, 0), (50, 1)])
def test_a_matte_that_is_all_past_the_clamp_is_pulled_back_only_if_it_is_wrong(bias, truth):
    network = MattingNetwork("mobilenetv3").double()
    network.project_mat.conv.bias.data[3] = bias
    network.project_mat.conv.weight.data[3] = 0  # So the unclamped alpha is the bias.
    pha = network(torch.rand(2, 3, 32, 32).double())[1]
    assert (pha == (bias > 0)).all()
    (pha - truth).abs().mean().backward()
    pull = ((bias > 0) - truth) / (1 + abs(bias - (bias > 0)))
    assert network.project_mat.conv.bias.grad[3].item() == pytest.approx(pull)


@pytest.mark.parametrize("variant", ["mobilenetv3_small", "bimobilenet_small"])
def test_a_missed_person_pulls_no_harder_on_a_network_whose_alpha_is_steep(variant):
    network = MattingNetwork(variant)
    head, src, pulls = network.project_mat.conv, torch.rand(2, 3, 32, 32, requires_grad=True), []
    for gain in (10, 10_000):
        head.weight.data[3], head.bias.data[3] = -gain, -gain
        pha = network(src)[1]
        assert not pha.any()
        pulls.append(torch.autograd.grad((1 - pha).mean(), src)[0].norm().item())
    assert pulls[1] == pytest.approx(pulls[0], rel=0.1)


def test_sign_keeps_zero_and_passes_gradients_up_to_one():
    x = torch.tensor([-1.5, -1, -0.2, 0, 0.2, 1, 1.5], requires_grad=True)
    y = Sign()(x)
    y.backward(torch.full_like(y, 3))
    assert y.tolist() == [-1, -1, -1, 0, 1, 1, 1]
    assert x.grad.tolist() == [0, 3, 3, 3, 3, 3, 0]


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 4)])
@pytest.mark.parametrize("shape", [(5, 32, 3, 1), (5, 32, 3, 2), (4, 6, 3, 1), (5, 32, 1, 1)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_convolution_of_signs_has_torchs_gradients(size, shape, layout):
    conv = BinaryConv2d(*shape, bias=True).double()
    x = torch.randn(3, shape[0], *size).double().to(memory_format=layout).requires_grad_()
    # A copy has no codes, so it takes torch's own backward pass.
    outputs = conv(Sign()(x)), conv(Sign()(x).clone())
    inputs = x, conv.weight, conv.bias
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 4), (8, 8)])
def test_the_dilated_depthwise_convolution_learns_as_torchs_does(size):
    plain = torch.nn.Conv2d(6, 6, 5, padding=4, dilation=2, groups=6, bias=False).double()
    x = torch.randn(2, 6, *size, dtype=torch.float64, requires_grad=True)
    outputs = plain(x), DilatedDepthwise(plain)(x)
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(y.square().sum(), (x, plain.weight)) for y in outputs)
    torch.testing.assert_close(*gradients)


def test_binary_weights_are_centred_and_scaled():
    conv = BinaryConv2d(4, 1, 1)
    conv.weight.data = torch.tensor([0.5, 1, 3, -0.5]).view(
        1, 4, 1, 1
    )  # Centred: -0.5, 0, 2, -1.5.
    weight = conv.binary_weight()
    weight.backward(torch.tensor([4.0, 8, 100, 100]).view_as(weight))
    assert weight.flatten().tolist() == [-1, 0, 1, -1]
    assert conv.weight.grad.flatten().tolist() == [1, 5, -3, -3]
    assert not conv.channel_threshold.requires_grad


def test_binary_weights_are_centred_in_fp32():
    conv = BinaryConv2d(3, 1, 1).bfloat16()
    conv.weight.data = torch.tensor([256, 256, 258]).view(1, 3, 1, 1).bfloat16()
    assert conv.binary_weight().sign().flatten().tolist() == [-1, -1, 1]


@pytest.mark.parametrize(
    ("variant", "conv", "bn", "momentum"),
    [
        ("mobilenetv3", "backbone.features.0.0", "backbone.features.0.1", 0.01),
        ("mobilenetv3", "decoder.decode1.conv.0", "decoder.decode1.conv.1", 0.1),
        ("resnet50", "backbone.conv1", "backbone.bn1", 0.1),
        ("bimobilenet", "decoder.decode4.conv.2", "decoder.decode4.conv.3", 0.1),
    ],
)
@torch.no_grad()
def test_running_statistics(variant, conv, bn, momentum):
    network, seen = MattingNetwork(variant), []
    convert_batchnorm(network, BatchNormPolicy())
    network.get_submodule(conv).register_forward_hook(lambda _m, _i, output: seen.append(output))
    network(torch.rand(1, 3, 3, 32, 32))
    variance, mean = torch.var_mean(*seen, dim=(0, 2, 3))
    layer = network.get_submodule(bn)
    torch.testing.assert_close(layer.running_mean, momentum * mean)
    torch.testing.assert_close(layer.running_var, 1 - momentum + momentum * variance)
    assert layer.num_batches_tracked == 1


def test_batchnorm_equals_torchs_in_float64_on_a_large_map():
    x = (torch.randn(6, 256, 256, 16) + 3).movedim(-1, 1).requires_grad_()
    ours, exact = torch.nn.Sequential(torch.nn.BatchNorm2d(16)), torch.nn.BatchNorm2d(16).double()
    convert_batchnorm(ours, BatchNormPolicy())
    outputs, weights = (ours(x), exact(x.double()).float()), torch.randn_like(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in outputs))
    torch.testing.assert_close(ours[0].running_var, exact.running_var.float(), rtol=1e-6, atol=0)


def test_bf16_statistics_do_not_stall():
    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(1, momentum=0.01))
    convert_batchnorm(layers, BatchNormPolicy())
    for parameter in layers.parameters():
        parameter.data = parameter.data.bfloat16()
    for _ in range(800):
        layers(torch.full((2, 1, 2, 2), 3, dtype=torch.bfloat16))
    assert layers[0].running_mean.item() == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_guided_filter_works_in_fp32(dtype):
    smooth = (0.7 + 0.01 * torch.rand(1, 3, 16, 16)).to(dtype)
    y = torch.rand(1, 4, 16, 16).to(dtype)
    refiner = FastGuidedFilter()
    with torch.autocast("cpu", dtype):
        result = refiner(smooth, smooth, y, None)
    torch.testing.assert_close(result, refiner(smooth.float(), smooth.float(), y.float(), None))


@torch.no_grad()
def test_outputs_have_the_dtype_of_the_input():
    network = MattingNetwork("bimobilenet").eval().bfloat16()
    for dtype in (torch.float32, torch.bfloat16):
        fgr, pha, *_ = network(torch.rand(1, 3, 32, 32, dtype=dtype), downsample_ratio=0.5)
        assert fgr.dtype == pha.dtype == dtype


def test_a_torchvision_classifier_loads_as_a_backbone(tmp_path):
    classifier = torchvision.models.mobilenet_v3_large()
    torch.save(classifier.state_dict(), tmp_path / "classifier.pth")
    network = MattingNetwork("mobilenetv3", pretrained_backbone=tmp_path / "classifier.pth")
    assert not changed(network.backbone.features.state_dict(), classifier.features.state_dict())


def test_bimattings_classifier_loads_as_a_backbone(tmp_path):
    weights = MattingNetwork("bimobilenet").backbone.state_dict()
    saved = {f"module.{k}": v for k, v in (weights | {"fc.weight": torch.ones(9, 1024)}).items()}
    torch.save({"epoch": 3, "state_dict": saved}, tmp_path / "imagenet.pth.tar")
    network = MattingNetwork("bimobilenet", pretrained_backbone=tmp_path / "imagenet.pth.tar")
    assert not changed(network.backbone.state_dict(), weights)
    with pytest.raises(MattekdError, match="does not fit the mobilenetv3 backbone"):
        MattingNetwork("mobilenetv3", pretrained_backbone=tmp_path / "imagenet.pth.tar")
    with pytest.raises(MattekdError, match="No hub has ImageNet weights"):
        MattingNetwork("bimobilenet", pretrained_backbone=True)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Did you mean 'mobilenetv3'"):
        MattingNetwork("mobilenet3")
    with pytest.raises(ValueError, match=r"not \(1, 32, 32, 3\)"):
        MattingNetwork()(torch.rand(1, 32, 32, 3))


def test_the_checkouts_short_import_gives_the_same_class_without_deepspeed():
    code = (
        "import sys, model, mattekd.model, mattekd.cli, mattekd.evaluation;"
        "print(model.MattingNetwork is mattekd.model.MattingNetwork, 'deepspeed' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"True False\n"
