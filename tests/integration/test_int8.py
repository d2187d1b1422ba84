"""`mattekd export --precision int8`, and training with its roundings."""

import logging
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sources.split import Split
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.export.int8 import export
from mattekd.export.int8.footage import read_footage
from mattekd.export.int8.graph import _SATURATION
from mattekd.inference import MattingStream, export_onnx
from mattekd.inference.in_torch import to_floats
from mattekd.media.footage import Footage
from mattekd.model import load_network
from mattekd.model.transforms.rounding import round_together
from mattekd.workflows.footage import run
from mattekd.workflows.footage.held_out import hold_out
from tests.support.keyer import write_footage
from tests.support.networks import CPU, calibrated, in_pytorch
from tests.support.videos import number_shown, numbered_frames, write_video

SIZE = 64, 48
on_tiny_networks = pytest.mark.parametrize("stand_ins", ["tiny"], indirect=True)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for seed in range(4):
        write_video(folder / f"{seed}.mp4", example_clip(SIZE, 7, seed))
    return folder


@pytest.fixture
def weights(tmp_path, stand_ins):
    return calibrated(stand_ins["mobilenetv3"], tmp_path)


def errors_by_frame(weights, output, clip, ratio):
    stream = MattingStream(output, threads=1)
    alphas = np.stack([stream.matte(frame)[1] for frame in clip]) / 255
    expected = in_pytorch(weights, to_floats(clip, CPU), ratio)[:, 3].numpy()
    assert expected.std() > 0.1
    return abs(alphas - expected).mean((1, 2))


@on_tiny_networks
def test_an_export_stays_close_over_300_frames_and_says_so(weights, clips, tmp_path, capsys):
    output, handlers = tmp_path / "int8.onnx", list(logging.root.handlers)
    flags = ["--precision=int8", f"--footage={clips}"]
    cli.main(["export", f"--checkpoint={weights}", f"--output={output}", *flags])
    assert logging.root.handlers == handlers
    onnx.checker.check_model(output, full_check=True)
    nodes = onnx.load(output).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    assert sum(n.op_type == "Conv" and dequantized.issuperset(n.input) for n in nodes) == 13

    errors = errors_by_frame(weights, output, [*example_clip(SIZE, 10, seed=9)] * 30, 1)
    assert errors[-50:].mean() < 1.2 * errors[:50].mean() < 0.02
    said = capsys.readouterr().out
    assert f"{output.stat().st_size / 1e6:.2f} MB" in said
    assert re.search(r"\d ms for a frame of 512×288", said)
    stated = float(re.search(r"by ([\d.]+) MAD", said)[1])
    assert stated == pytest.approx(1000 * errors.mean(), rel=0.5)


@on_tiny_networks
def test_training_rounds_about_as_much_as_the_export_does(weights, clips, tmp_path):
    export_onnx(weights, output := tmp_path / "int8.onnx", precision="int8", footage=clips)
    clip = example_clip(SIZE, 7, seed=9)
    plain, rounding = load_network(weights), load_network(weights)
    rounding.round({"decoder": "w8a8"})
    alphas = [network(to_floats(clip, CPU)[None])[1] for network in (plain, rounding)]
    exported = errors_by_frame(weights, output, clip, 1).mean()
    assert 0.3 * exported < (alphas[0] - alphas[1]).abs().mean() < 3 * exported

    exact, rounded = (
        torch.autograd.grad(alpha.sum(), next(network.parameters()))[0].flatten()
        for alpha, network in zip(alphas, (plain, rounding), strict=True)
    )
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.9


def test_a_shut_gate_stays_shut_for_a_thousand_frames():
    assert 1000 * torch.tensor(-float(_SATURATION["Sigmoid"])).sigmoid() < 0.01


def test_a_fixed_export_of_a_real_backbone_is_small(clips, tmp_path):
    # At full gain, a random backbone amplifies its own roundings, as a trained one does not.
    weights = calibrated("mobilenetv3_small_lean", tmp_path, gain=0.3)
    output = tmp_path / "int8.onnx"
    options = {"size": (96, 96), "downsample_ratio": 1, "outputs": "alpha"}
    export_onnx(weights, output, precision="int8", footage=clips / "0.mp4", **options)
    floats = sum(each.nbytes for each in torch.load(weights).values())
    assert output.stat().st_size < 0.35 * floats
    errors = errors_by_frame(weights, output, example_clip((96, 96), 3), 1)
    assert errors.max() < 0.05


def test_rounding_stays_on_the_grid_and_beats_the_nearest_level():
    inputs, weights = 2 + torch.randn(500, 4) @ torch.randn(4, 64), torch.randn(32, 64)
    weights[0] = 0
    rounded = round_together(weights[None], (inputs.T @ inputs)[None], 255)[0]
    assert not rounded[0].any()
    weights, rounded = weights[1:], rounded[1:]
    steps = rounded.abs().amax(1, keepdim=True) / 127
    torch.testing.assert_close(rounded, (rounded / steps).round() * steps)
    nearest = (weights / steps).round() * steps
    assert (inputs @ (rounded - weights).T).std() < 0.5 * (inputs @ (nearest - weights).T).std()


def test_footage_may_mix_videos_frames_photographs_and_damaged_files(tmp_path):
    write_video(tmp_path / "a.mp4", example_clip((1024, 96), 40))
    (tmp_path / "b.mp4").write_bytes(b"no video")
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate([*example_clip(SIZE, 1)] * 5):
        Image.fromarray(frame).save(tmp_path / f"frames/{number}.png")
    for name, size in (("one", (40, 50)), ("speck", (8, 8)), ("two", (50, 40))):
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    parts = read_footage(Footage(tmp_path).whole(), None)
    calibrating, checking = ([np.shape(clip) for clip in part] for part in parts)
    assert calibrating == [(16, 48, 512, 3), (5, 48, 64, 3), (2, 50, 40, 3), (2, 40, 50, 3)]
    assert checking == [(16, 48, 512, 3)]


def test_calibration_and_its_check_take_other_frames_from_all_over_a_video(tmp_path):
    for length in (240, 8):
        video = write_video(tmp_path / f"{length}.mp4", numbered_frames(length))
        calibrating, checking = (
            {number_shown(frame) for clip in part for frame in clip}
            for part in read_footage(Footage(video).whole(), None)
        )
        assert checking
        assert calibrating.isdisjoint(checking)
        assert {4 * number // length for number in calibrating | checking} == {0, 1, 2, 3}


@on_tiny_networks
@pytest.mark.parametrize(("videos", "photographs", "length"), [(1, 0, 200), (6, 6, 8)])
def test_distill_calibrates_on_nothing_that_it_holds_out(
    weights, tmp_path, monkeypatch, videos, photographs, length
):
    folder = write_footage(tmp_path / "footage", videos, photographs, SIZE, length)
    held_out, read, seen = hold_out(folder, Split()), Footage.read, set()

    def watched(footage, piece, size):
        seen.update((piece.clip, number) for number in piece.numbers)
        return read(footage, piece, size)

    monkeypatch.setattr(Footage, "read", watched)
    workspace = SimpleNamespace(weights=weights, export=tmp_path / "student.onnx")
    run._export(SimpleNamespace(precision="int8"), workspace, held_out)
    assert "report" in {each.role for each in held_out.held}
    assert len(seen) >= 32
    assert seen.isdisjoint((each.clip, n) for each in held_out.held for n in each.numbers)


@on_tiny_networks
def test_what_cannot_be_calibrated_is_refused(weights, clips, stand_ins, tmp_path, monkeypatch):
    output, binary = tmp_path / "int8.onnx", calibrated(stand_ins["bimobilenet"], tmp_path)
    monkeypatch.setattr(export, "_ALLOWED", 1e-5)
    for source, precision, footage, message in (
        (weights, "int8", None, "needs --footage"),
        (weights, "fp16", clips, "for --precision int8 only"),
        (weights, "int8", tmp_path / "none", "does not exist"),
        (weights, "int8", tmp_path, "holds no pictures or videos"),
        (binary, "int8", clips, r"ends in \.bits"),
        (weights, "int8", clips / "0.mp4", "so it was not written"),
    ):
        with pytest.raises(MattekdError, match=message):
            export_onnx(source, output, precision=precision, footage=footage)
    assert not output.exists()
