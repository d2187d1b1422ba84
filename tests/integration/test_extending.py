"""The plugins of docs/python.md, as they are written there."""

import os
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from mattekd import MattekdError, cli
from mattekd.model import MattingNetwork, load_network
from mattekd.storage.weights import read_weights, write_weights
from tests.support.jobs import assert_same_training, changed, latest
from tests.support.processes import ROOT, Ranks, metrics, train, zero


@pytest.fixture
def example(tmp_path):
    """Return a function that writes an example to its file, and returns the flag that loads it."""

    def write(name):
        page = (ROOT / "docs/python.md").read_text()
        (code,) = re.findall(rf"```python\n(# {name}\.py.*?)```", page, re.DOTALL)
        (tmp_path / f"{name}.py").write_text(code)
        return f"--plugin={tmp_path / name}.py"

    return write


def use(run, footage, *plugins):
    """Convert, list, export and run a student, with no flag that says what it is."""
    student, onnx = run / "student.safetensors", run / "student.onnx"
    commands = [
        ["convert", run / "ckpt", student],
        ["taps", student, "f4", "--resolution=64"],
        ["export", f"--checkpoint={student}", f"--output={onnx}"],
    ]
    for file in (student, onnx):
        video = f"--input-source={footage}/clip.mp4", "--output-type=png_sequence"
        alpha = f"--output-alpha={run}/{file.suffix[1:]}"
        commands.append(["infer", f"--checkpoint={file}", *video, alpha])
    for words in commands:
        cli.main([*map(str, words), *plugins])
    assert not changed(read_weights(student), latest(run).weights)
    ours, exported = (
        np.stack([Image.open(path) for path in sorted((run / kind).iterdir())]).astype(int)
        for kind in ("safetensors", "onnx")
    )
    assert len(ours) == 10
    assert np.abs(ours - exported).max() <= 1


def test_the_student_and_the_term(flags, distilling, example, footage, tmp_path):
    plugins, run = [example("slim"), example("huber")], tmp_path / "run"
    settings = {"distill_terms": "{huber: {delta: 2}}", "passes": "matting", **distilling}
    first = flags(model_variant="slim", widths="{deepest: 24}", max_steps=1, **settings)
    train([*first, *plugins]).succeed()
    second = flags(resume="auto", max_steps=2, activation_checkpointing=True, **settings)
    assert "--widths was" not in train([*second, *plugins]).succeed()
    assert [row["distill_lr/huber/f4"] > 0 for row in metrics(run)] == [True, True]
    assert latest(run).weights["backbone.stages.3.0.weight"].shape[0] == 24

    with pytest.raises(MattekdError, match=r"'slim' is none of .* needs its --plugin"):
        load_network(run / "ckpt/epoch-0.pth")
    Ranks(use, run, footage, plugins[0]).succeed()


def test_the_teacher_and_the_optimizer(flags, example, footage, tmp_path):
    torch.save(
        lraspp_mobilenet_v3_large(num_classes=1, weights_backbone=None).state_dict(),
        tmp_path / "portraits.pth",
    )
    settings = {"teacher_checkpoint": "portraits", "unlabeled": footage, "passes": "unlabeled"}
    settings |= {"optimizer": "lion", "lr": 1e-4, "config": zero(2, "fp16"), "resume": "auto"}
    plugins, weights = [example("portraits"), example("lion")], []
    for steps in (1, 2):
        words = flags(distill=True, log_train_images_interval=1, max_steps=steps, **settings)
        Ranks(train_in, tmp_path, [*words, *plugins]).succeed()
        weights.append(latest(tmp_path / "run").weights["aspp.aspp1.0.weight"])
    assert [row["distill_unlabeled/alpha/pha"] > 0 for row in metrics(tmp_path / "run")] == [1, 1]
    assert (weights[1] - weights[0]).abs().median().item() == pytest.approx(1e-4, rel=1e-2)
    assert latest(tmp_path / "run").optimizer["momentum/network.aspp.aspp1.0.weight"].any()


def train_in(folder, words):
    os.chdir(folder)
    cli.main(["train", *words])


def test_a_run_takes_its_network_from_the_checkpoint(make_job, tmp_path):
    start = MattingNetwork("mobilenetv3_small", widths={"block12": 32}, frame_size=96)
    write_weights(tmp_path / "start.pth", start.state_dict())
    job = make_job(checkpoint=tmp_path / "start.pth", config=zero(1, "bf16"))
    assert (job.settings.model_variant, job.settings.widths) == (start.variant, {"block12": 32})
    assert job.learner.task.network.frame_size == 96
    described = job.learner.engine.weights()["network.description"]
    assert torch.equal(described, start.state_dict()["description"])
    with pytest.raises(MattekdError, match=r"at these --widths\. Of another shape"):
        make_job(checkpoint=tmp_path / "start.pth", widths="{decode4: 8}")
    with pytest.raises(MattekdError, match=r"--model-variant: .* Did you mean 'resnet50'"):
        make_job(model_variant="resnet")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["slim", "timm/resnet18.a1_in1k"])
def test_a_student_goes_all_the_way(flags, distilling, example, footage, tmp_path, variant):
    plugins = [example("slim")] if variant == "slim" else []
    settings = {"config": zero(2, "fp16"), "backbone_weights": None, "resume": "auto", **distilling}
    for run, steps, named in (("whole", 2, variant), ("resumed", 1, variant), ("resumed", 2, None)):
        words = flags(run, model_variant=named, max_steps=steps, **settings)
        output = train([*words, *plugins], ranks=2).succeed()
    assert "Resuming from" in output
    assert latest(tmp_path / "whole").state["skipped_steps"] == 0
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")
    Ranks(use, tmp_path / "resumed", footage, *plugins).succeed()
