"""The job from end to end, as typed. The Makefile runs it on the newest and lowest libraries."""

import json
import subprocess

import pytest
import torch
from PIL import Image

from mattekd.inference import export_onnx, matte_video
from mattekd.model import MattingNetwork
from tests.support.processes import ROOT, free_port, launch, metrics
from tests.support.videos import counting_frames, frames_of, write_video

pytestmark = pytest.mark.slow


def mattekd(line, cwd):
    subprocess.run(["mattekd", *line.split()], cwd=cwd, check=True)


def test_two_ranks_distil_a_student_that_mattes_a_video(flags, distilling, tmp_path):
    config = json.loads((ROOT / "ds_configs/fp16_zero2_clip.json").read_text())
    config["fp16"]["initial_scale_power"] = 4  # Or the first steps would only find the scale.
    settings = flags(config=config, model_variant="bimobilenet", max_steps=2, **distilling)
    words = ["deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", "train_ds.py"]
    assert launch(*words, *settings, log=tmp_path / "log").wait() == 0, (
        tmp_path / "log"
    ).read_text()
    assert any(tag.startswith("distill") for tag in metrics(tmp_path / "run")[-1])

    mattekd("convert run/ckpt student.pth", tmp_path)
    weights = torch.load(tmp_path / "student.pth")
    MattingNetwork("bimobilenet").load_state_dict(weights)
    assert all(value.isfinite().all() for value in weights.values())

    write_video(tmp_path / "talk.mp4", counting_frames(3), sound="aac")
    mattekd("infer --checkpoint student.pth --input-source talk.mp4", tmp_path)
    shapes = [frame.pixels.shape for frame in frames_of(tmp_path / "talk_matted.mp4")]
    assert shapes == [(48, 64, 3)] * 3


def test_an_8_bit_export_mattes_an_avif(keyer, people, tmp_path):
    Image.new("RGB", (64, 48), "grey").save(tmp_path / "me.avif")
    export_onnx(keyer, tmp_path / "a.onnx", precision="int8", footage=people)
    matte_video(tmp_path / "a.onnx", tmp_path / "me.avif", output_composition=tmp_path / "me.png")
    with Image.open(tmp_path / "me.png") as result:
        assert (result.size, result.mode) == ((64, 48), "RGBA")
