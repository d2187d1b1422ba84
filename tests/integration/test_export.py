import warnings
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.export import onnx as export
from mattekd.inference import MattingStream, export_onnx, matte_video
from mattekd.inference.in_torch import to_floats
from mattekd.inference.loading import load_predictor
from mattekd.model import MattingNetwork
from mattekd.model.blocks.ops import rescale
from tests.support.marks import slow
from tests.support.networks import CPU, calibrated, in_pytorch


def as_rvms_players_do(path, src, ratio):
    session, images = onnxruntime.InferenceSession(str(path)), []
    rec = [np.zeros((1, 1, 1, 1), np.float32)] * 4
    for frame in src.numpy():
        states = dict(zip(("r1i", "r2i", "r3i", "r4i"), rec, strict=True))
        fgr, pha, *rec = session.run(
            [], {"src": frame[None], **states, "downsample_ratio": np.float32([ratio])}
        )
        images.append(np.concatenate([fgr, pha], axis=1))
    assert " ".join(output.name for output in session.get_outputs()) == "fgr pha r1o r2o r3o r4o"
    return torch.from_numpy(np.concatenate(images))


@pytest.mark.parametrize(
    "variant",
    [
        *("mobilenetv3", "bimobilenet_small"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("bimobilenet", "resnet50")),
    ],
)
def test_an_export_matches_pytorch_over_ten_frames_at_two_sizes(tmp_path, capsys, variant):
    weights, output = calibrated(variant, tmp_path), tmp_path / "model.onnx"
    cli.main(["export", f"--checkpoint={weights}", f"--output={output}"])
    onnx.checker.check_model(output)
    assert ("ends in .bits" in "".join(capsys.readouterr())) == variant.startswith("bi")
    for size, ratio in (((64, 48), 1), ((131, 77), 0.5)):
        src = to_floats(example_clip(size, 10, seed=9), CPU)
        expected = in_pytorch(weights, src, ratio)
        assert 0.05 < expected[:, 3].mean() < 0.95
        difference = (as_rvms_players_do(output, src, ratio) - expected).abs()
        if variant.startswith("bi"):
            own = (in_pytorch(weights, src, ratio, torch.float64) - expected).abs().mean()
            assert difference.mean() <= 2 * own + 0.005
        else:
            assert difference.max() < 1e-4


@pytest.mark.parametrize("precision", [slow("fp32"), "fp16"])
def test_a_fixed_export_has_only_static_shapes_and_mattes_a_file(tmp_path, precision):
    weights, output = calibrated("mobilenetv3", tmp_path), tmp_path / "fixed.onnx"
    export_onnx(weights, output, size=(96, 64), downsample_ratio=0.5, precision=precision)
    graph = onnx.load(output).graph
    shapes = {
        value.name: [d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }
    assert "downsample_ratio" not in shapes
    assert (shapes["pha"], shapes["r4i"], shapes["r4o"]) == ([1, 1, 64, 96], *[[1, 64, 2, 3]] * 2)
    assert graph.input[0].type.tensor_type.elem_type == {"fp32": 1, "fp16": 10}[precision]

    Image.fromarray(example_clip((96, 64), 1)[0]).save(tmp_path / "in.png")
    matte_video(output, tmp_path / "in.png", output_alpha=tmp_path / "a.png")
    matte_video(weights, tmp_path / "in.png", output_alpha=tmp_path / "b.png", downsample_ratio=0.5)
    ours, theirs = (np.asarray(Image.open(tmp_path / name), float) for name in ("a.png", "b.png"))
    assert abs(ours - theirs).mean() < (0.01 if precision == "fp32" else 2.5)


@pytest.mark.parametrize("variant", ["tiny", "tiny_lean"])
def test_a_file_declares_its_channels_and_mattes_the_edge_as_it_does_every_pixel(tmp_path, variant):
    export_onnx(calibrated(variant, tmp_path), output := tmp_path / "s.onnx")
    graph = onnx.load(output).graph
    declared = {each.name: each.type.tensor_type.shape.dim[1].dim_value for each in graph.output}
    assert declared == {"fgr": 3, "pha": 1, "r1o": 4, "r2o": 4, "r3o": 4, "r4o": 4}
    assert not any(a.name == "ceil_mode" and a.i for node in graph.node for a in node.attribute)
    stream, clip = MattingStream(output, downsample_ratio=0.3), example_clip((250, 141), 3)
    alphas = np.stack([stream.matte(frame)[1] for frame in clip]) / 255
    dense = load_predictor(output)(to_floats(clip), 0.3)[1][:, 0].numpy()
    assert abs(alphas - dense).max() < 0.01 < dense.std()


def test_a_traced_student_has_no_operator_that_ncnn_lacks():
    network, frame = MattingNetwork("mobilenetv3_lean").eval(), torch.rand(1, 3, 64, 64)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(network, (frame, *network(frame)[2:]), check_trace=False)
    operators = {node.kind() for node in traced.inlined_graph.nodes()}
    assert operators & {"aten::_convolution", "aten::expand_as"} == {"aten::_convolution"}


def test_no_rounding_of_the_ratio_changes_the_size_that_the_network_sees(tmp_path):
    class Shrink(torch.nn.Module):
        def forward(self, src, ratio):
            return export._Rescale.apply(src, ratio)

    example, path = (torch.rand(1, 3, 8, 8), torch.tensor([0.5])), str(tmp_path / "shrink.onnx")
    options = {"input_names": ["src", "ratio"], "dynamic_axes": {"src": [2, 3]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Shrink(), example, path, opset_version=17, dynamo=False, **options)
    session = onnxruntime.InferenceSession(path)
    cases = [(side, Fraction(512, side)) for side in range(513, 4097)]
    cases += [(side, Fraction(n, 100)) for side in (480, 720, 1080, 1920) for n in range(10, 100)]
    for side, ratio in cases:
        src = torch.zeros(1, 3, 10, side)
        (small,) = session.run([], {"src": src.numpy(), "ratio": np.float32([float(ratio)])})
        assert small.shape == rescale(src, float(ratio)).shape
        assert small.shape[3] == int(side * ratio)


def test_a_fixed_export_agrees_where_32_bits_round_the_size_down(tmp_path):
    assert np.float32(427) * np.float32(64 / 427) < 64
    weights, output = calibrated("mobilenetv3_small", tmp_path), tmp_path / "fixed.onnx"
    assert export_onnx(weights, output, size=(427, 240), downsample_ratio=64 / 427) < 1e-4
    with pytest.raises(MattekdError, match="is an input"):
        export_onnx(weights, weights)


def test_an_export_that_differs_is_not_written(tmp_path, monkeypatch):
    def baked_wrongly(network):
        network.project_mat.conv.bias += 0.01
        return network

    weights = calibrated("tiny", tmp_path)
    monkeypatch.setattr(export, "bake_binary_weights", baked_wrongly)
    with pytest.raises(MattekdError, match=r"differs from PyTorch by 0\.01"):
        export_onnx(weights, tmp_path / "model.onnx", size=(64, 64))
    assert list(tmp_path.iterdir()) == [weights]


@pytest.mark.parametrize(("ratio", "precision"), [(1, "fp32"), (0.5, "fp16")])
def test_a_fixed_export_can_leave_out_the_foreground(tmp_path, ratio, precision):
    weights, output = calibrated("tiny", tmp_path), tmp_path / "alpha.onnx"
    fixed = ["--size", "96", "64", f"--downsample-ratio={ratio}", f"--precision={precision}"]
    cli.main(["export", f"--checkpoint={weights}", f"--output={output}", "--outputs=alpha", *fixed])
    assert " ".join(each.name for each in onnx.load(output).graph.output) == "pha r1o r2o r3o r4o"
    stream, clip = MattingStream(output, threads=1), example_clip((96, 64), 2)
    alphas = np.stack([stream.matte(frame)[1] for frame in clip]) / 255
    expected = in_pytorch(weights, to_floats(clip, CPU), ratio)[:, 3].numpy()
    assert abs(alphas - expected).mean() < 0.01 < expected.std()
    upright = stream.matte(clip[0][:, :32])[1]
    between_bars = stream.matte(np.pad(clip[0][:, :32], ((0, 0), (32, 32), (0, 0))))[1]
    assert np.array_equal(upright, between_bars[:, 32:64])
