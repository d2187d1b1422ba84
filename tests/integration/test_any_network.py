"""A user's whole network as a student and as a teacher, and teachers as they are published."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from mattekd import MattekdError, cli
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.distill.listing import list_taps
from mattekd.distill.taps import read_taps
from mattekd.inference import MattingStream, export_onnx
from mattekd.model import MattingNetwork, load_network, register_network
from mattekd.model.architectures import ARCHITECTURES
from mattekd.model.architectures.base import set_widths
from mattekd.model.parts import Call, Mode
from mattekd.model.plugged import build_network
from mattekd.storage.weights import write_weights
from mattekd.training import teachers
from tests.support import attention, videos, whole
from tests.support.jobs import assert_same_training, changed, iterate, latest
from tests.support.processes import ROOT, metrics, train, zero
from tests.support.runs import run_here

NAMES = ("unet", "recurrent", "joining")


@pytest.fixture
def saved(tmp_path):
    def save(name):
        write_weights(path := tmp_path / f"{name}.pth", build_network(name).state_dict())
        return path

    return save


@pytest.fixture
def registered():
    def register(build):
        register_network("mine")(build)
        return build_network("mine")

    yield register
    ARCHITECTURES.pop("mine", None)


def command(*words):
    cli.main([str(word) for word in words])


def scalars_of(job):
    scalars = {tag: v for step in iterate(job, 2) for tag, v in step.scalars.items()}
    assert all(map(math.isfinite, scalars.values()))
    return scalars


def pairs_of(job):
    return {(link.pair.student, link.pair.teacher) for link in job.learner.task.distiller.links}


def streamed(path, frames, ratio=None):
    stream = MattingStream(path, downsample_ratio=ratio)
    return np.stack([stream.matte(frame)[1] for frame in frames]).astype(int)


def test_it_gives_what_the_module_does_and_starts_from_the_same_weights():
    network, src = build_network("unet").eval(), torch.rand(2, 2, 3, 32, 48)
    torch.manual_seed(0)
    fgr, pha = network(src)
    assert torch.equal(pha, whole.UNet().eval()(src.clone()))
    assert torch.equal(fgr, src)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ratio", [1, 0.4])
def test_a_clip_goes_on_from_its_states_at_any_size(name, ratio):
    network, src = build_network(name).eval(), torch.rand(2, 3, 3, 53, 71)
    fgr, pha, *_ = network(src, downsample_ratio=ratio)
    assert (fgr.shape, pha.shape) == (src.shape, (2, 3, 1, 53, 71))
    states = network(src[:, :2], downsample_ratio=ratio)[2:]
    assert len(states) == (0 if name == "unet" else 2)
    last = network(src[:, 2], *states, downsample_ratio=ratio)[1]
    torch.testing.assert_close(last, pha[:, 2], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda src: src[:, :, 0], r"returns \[\(1, 2, 65, 127\)\]. It must return an alpha"),
        (lambda src: {"pha": src[:, :, :1]}, "returns .'dict'."),
        (lambda src: (src[:, :, :1], "state"), "only states: tensors"),
        (lambda src: (src[:, :, :1], src), "when they go on from its states"),
        (lambda src: src[:, :, :1] + torch.zeros(224, 224), "resize in its `forward`"),
    ],
)
def test_a_module_that_does_not_fit(registered, forward, message):
    with pytest.raises(MattekdError, match=message):
        registered(type("Mine", (nn.Module,), {"forward": staticmethod(forward)}))


def test_patches_cover_the_whole_frame(registered):
    def patched(src):
        means = nn.functional.avg_pool3d(src[:, :, :1], (1, 16, 16))
        return means.repeat_interleave(16, 3).repeat_interleave(16, 4)

    network = registered(type("Mine", (nn.Module,), {"forward": staticmethod(patched)}))
    src = nn.functional.pad(torch.zeros(1, 3, 32, 32), (0, 15), value=1)
    assert network(src)[1][..., -1].min() > 0.9


@pytest.mark.parametrize("name", ["unet", "joining"])
def test_it_learns_in_every_pass_from_bare_distill(make_job, saved, people, name):
    job = make_job(
        model_variant=name,
        lr=0.03,
        train_hr=True,
        distill=True,
        teacher_checkpoint=saved("tiny"),
        unlabeled=people,
        activation_checkpointing=True,
    )
    engine = job.learner.engine
    before, scalars = engine.weights(), scalars_of(job)
    assert engine.groups["net"].rate == 0.03
    for each in ("lr", "hr", "unlabeled", "seg_video", "seg_image"):
        assert scalars[f"grad_norm/{each}"] > 0
        assert any(tag.startswith(f"distill_{each}/layers/") for tag in scalars)
    still = before.keys() - changed(before, engine.weights()) - {"network.description"}
    assert {key.split(".")[2] for key in still} == ({"stem"} if name == "unet" else set())


@pytest.mark.parametrize(
    ("variant", "patterns", "frozen"),
    [
        ("recurrent", "enc*,head.bias", lambda key: "encoder" in key or "head.bias" in key),
        ("tiny", "backbone,**.gru", lambda key: "backbone" in key or ".gru." in key),
    ],
)
def test_layers_are_frozen_by_pattern(make_job, variant, patterns, frozen):
    engine = make_job(model_variant=variant, freeze=patterns, train_hr=True).learner.engine
    trained = {key for group in engine.groups.values() for key in group.parameters}
    assert trained == {key for key in engine.parameters() if not frozen(key)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze": "head,haed"}, "--freeze: 'haed' matches no parameter of unet"),
        ({"freeze": "**"}, "Every part that the passes use is frozen"),
        ({"quantize": "int8"}, "--quantize: 'decoder' matches no convolution"),
        ({"widths": "{decode1: 8}"}, "--widths is for our decoder"),
        ({"model_variant": "unet_lean"}, "'unet_lean' is none of"),
    ],
)
def test_what_cannot_be_done_is_refused(make_job, settings, message):
    with pytest.raises(MattekdError, match=message):
        make_job(**{"model_variant": "unet"} | settings)


def test_it_starts_from_a_plain_loops_weights(make_job, tmp_path):
    torch.save((own := whole.UNet()).state_dict(), tmp_path / "own.pth")
    network = make_job(model_variant="unet", checkpoint=tmp_path / "own.pth").learner.task.network
    assert not changed(own.state_dict(), network.net.state_dict())


def test_it_resumes_to_the_bit_with_its_states(cluster, flags, saved, tmp_path):
    settings = {"model_variant": "joining", "stream_length": 4, "passes": "matting", "max_steps": 4}
    settings |= {"distill": True, "teacher_checkpoint": saved("recurrent"), "resume": "auto"}
    for run, stop_at in (("whole", None), ("resumed", 1), ("resumed", 2), ("resumed", None)):
        run_here(cluster, flags(run, **settings), stop_at)
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")
    command("convert", tmp_path / "whole/ckpt", tmp_path / "out.pth")
    weights = load_network(tmp_path / "out.pth").state_dict()
    assert not changed(weights, latest(tmp_path / "whole").weights)


@pytest.mark.parametrize(("name", "ratio"), [("unet", 1), ("recurrent", 0.5)])
def test_an_export_takes_any_size_and_ratio(saved, tmp_path, name, ratio):
    export_onnx(path := saved(name), tmp_path / "out.onnx")
    frames = example_clip((75, 54), 3)
    exported = streamed(tmp_path / "out.onnx", frames, ratio)
    assert np.abs(exported - streamed(path, frames, ratio)).max() <= 1


def test_in_8_bits_it_is_small_and_still_computes_in_floats(registered, tmp_path):
    network, frames = registered(lambda: whole.UNet(64)), example_clip((64, 48), 4)
    write_weights(path := tmp_path / "mine.pth", network.state_dict())
    footage = videos.write_video(tmp_path / "a.mp4", frames)
    export_onnx(path, output := tmp_path / "out.onnx", precision="int8", footage=footage)
    assert output.stat().st_size < 0.35 * path.stat().st_size
    assert b"QuantizeLinear" not in output.read_bytes()
    assert np.abs(streamed(output, frames) - streamed(path, frames)).max() <= 1


def test_states_that_cannot_start_from_one_zero_need_a_size(saved, tmp_path):
    path, output = saved("joining"), tmp_path / "out.onnx"
    with pytest.raises(MattekdError, match="--size"):
        export_onnx(path, output)
    assert not output.exists()
    export_onnx(path, output, size=(75, 54), outputs="alpha")
    frames = example_clip((75, 54), 3)
    assert np.abs(streamed(output, frames) - streamed(path, frames)).max() <= 1


def test_it_is_validated_in_zero_3(cluster, flags, tmp_path):
    settings = {"config": zero(3), "disable_validation": False, "ema_decay": 0.5, "frame_size": 32}
    run_here(cluster, flags(model_variant="joining", passes="matting", max_steps=1, **settings))
    assert any(0 < row.get("valid_pha_mad", 0) < 1000 for row in metrics(tmp_path / "run"))


def test_it_is_compared_even_if_it_cannot_be_exported(saved, tmp_path):
    videos.write_video(clip := tmp_path / "clip.mp4", example_clip((96, 64), 3))
    command("compare", saved("unet"), saved("joining"), "--footage", clip, "--output", tmp_path)
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert next(row for row in rows if row["name"] == "joining.pth")["mad"] > 0


def test_it_is_evaluated(saved, data, tmp_path):
    scores, truth = tmp_path / "scores.json", data / "ImageMatte/valid"
    command("evaluate", "--checkpoint", saved("joining"), "--true-dir", truth, "--json", scores)
    assert "pha_mad" in scores.read_text()


def test_taps_are_the_modules_own_paths(saved):
    for source in ("unet", str(saved("unet"))):
        assert list_taps(source, "model.3", 64).split()[-7:] == [
            "model.3",
            "Conv2d",
            "8",
            "×",
            "16",
            "×",
            "16",
        ]
    assert list_taps("unet_teacher", "model.3", 64).endswith("12 × 16 × 16")


@pytest.mark.parametrize("last", [False, True])
def test_tokens_and_maps_with_their_channels_last_lie_on_their_grid(registered, last):
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Conv2d(3, 6, 8, 8), nn.LayerNorm(6)

        def forward(self, src):
            x = self.embed(src.flatten(0, 1)).movedim(1, -1)
            self.norm(x if last else torch.cat([x[:, 0, :1], x.flatten(1, 2)], dim=1))
            return src[:, :, :1]

    network, src = registered(Patches), torch.rand(2, 1, 3, 32, 56)
    features = read_taps(network, src, Call(Mode.MATTING), ["embed", "norm"])[1]
    expected = network.net.norm(features["embed"].movedim(2, -1)).movedim(-1, 2)
    torch.testing.assert_close(features["norm"], expected)


def test_a_plugins_teacher_teaches_its_layers_in_fp32(make_job):
    teaching = {"distill": True, "teacher_checkpoint": "unet_teacher", "model_variant": "tiny"}
    job = make_job(**teaching, train_hr=True, config=zero(1, "bf16"))
    assert {theirs for _, theirs in pairs_of(job)} >= {"model.3", "pha"}
    assert any(tag.startswith("distill_seg_image/layers/") for tag in scalars_of(job))
    assert job.learner.teachers.engines["matting"].network.module.head.weight.dtype == torch.float
    job = make_job(**teaching, distill_terms="{l2: {taps: [{f2: model.1}, f1]}}")
    assert pairs_of(job) == {("f2", "model.1"), ("f1", "model.0")}


def test_dinov2_teaches_its_deepest_stage(make_job, dinov2):
    job = make_job(model_variant="unet", distill=True, foundation_teacher=dinov2, passes="matting")
    assert pairs_of(job) == {("model.3", "f4")}


def test_a_run_that_learned_only_a_plugins_mattes_keeps_to_that(
    cluster, flags, tmp_path, monkeypatch
):
    settings = {"distill": True, "teacher_checkpoint": "unet_teacher", "model_variant": "tiny"}
    words = flags(**settings, passes="matting", max_steps=3, resume="auto")
    with monkeypatch.context() as release:  # It recorded no default terms.
        release.setattr(teachers._default_terms, "__defaults__", ("outputs",))
        release.setattr("mattekd.training.checkpoints.record._terms", lambda *_: ())
        run_here(cluster, words, 1)
    for stop_at in (2, None):
        run_here(cluster, words, stop_at)
    assert latest(tmp_path / "run").state["progress"]["iterations"] == 3
    tags = {tag for row in metrics(tmp_path / "run") for tag in row if tag.startswith("distill_")}
    assert tags == {"distill_lr/alpha/pha"}


def test_a_pruned_file_has_its_widths_read_from_its_shapes(make_job, tmp_path):
    widths = {"block3": 50, "block16": 400, "decode4": 64, "decode2": 24, "hidden": 8, "refiner": 9}
    network = MattingNetwork(widths=widths).eval()
    gate = network.backbone.features[4].block[2]  # No width names its squeeze.
    set_widths(gate.fc1, outputs=11)
    set_widths(gate.fc2, inputs=11)
    weights = {key: v for key, v in network.state_dict().items() if key != "description"}
    torch.save(weights, path := tmp_path / "pruned.pth")
    command("convert", path, tmp_path / "out.pth")
    loaded, src = load_network(tmp_path / "out.pth"), torch.rand(1, 3, 64, 64)
    assert loaded.widths == network.widths
    assert torch.equal(loaded(src)[1], network(src)[1])
    student = make_job(checkpoint=path, passes="matting").learner.task.network
    assert not changed(student.state_dict(), network.state_dict())
    key = "backbone.features.4.block.2.fc2.weight"
    torch.save(weights | {key: weights[key][:, :5]}, path)
    with pytest.raises(MattekdError, match=r"does not fit mobilenetv3\. Of another shape"):
        load_network(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "plugin"), [("lraspp", ROOT / "examples/own_network.py"), ("vit", attention.__file__)]
)
def test_a_strangers_network_from_training_to_use(flags, distilling, tmp_path, name, plugin):
    assert len(Path(plugin).read_text().splitlines()) < 25
    common = {"plugin": plugin, "config": zero(2, "fp16"), "resume": "auto", "passes": "matting"}
    for run, steps in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        words = flags(run, model_variant=name, max_steps=steps, **common, **distilling)
        train(words, ranks=2).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")

    weights, export, plugged = tmp_path / "own.pth", tmp_path / "own.onnx", f"--plugin={plugin}"
    command("convert", tmp_path / "resumed/ckpt", weights, plugged)
    command("export", "--checkpoint", weights, "--output", export, plugged)
    videos.write_video(clip := tmp_path / "clip.mp4", example_clip((100, 70), 3))
    mattes = []
    for file in (weights, export):
        output = tmp_path / file.suffix[1:]
        options = "--input-source", clip, "--output-alpha", output, "--output-type", "png_sequence"
        command("infer", "--checkpoint", file, *options, plugged)
        mattes.append(np.stack([Image.open(each) for each in sorted(output.glob("*.png"))]))
    assert mattes[0].shape == (3, 70, 100)
    assert np.abs(mattes[0].astype(int) - mattes[1]).max() <= 1

    student = {"model_variant": "bimobilenet", "distill": True, "teacher_checkpoint": weights}
    train(flags("taught", max_steps=2, **common, **student), ranks=2).succeed()
    for run in ("whole", "taught"):
        assert latest(tmp_path / run).state["skipped_steps"] == 0
        last = metrics(tmp_path / run)[-1]
        layers = [value for tag, value in last.items() if tag.startswith("distill_lr/layers/")]
        assert len(layers) >= 3
        assert all(0 < value < 4 for value in layers)
