"""What both releases write. This runs on a release's code, in the folder to fill."""

import json
import multiprocessing
import shutil
from pathlib import Path

import torch
import yaml
from PIL import Image

import mattekd.training.stages  # Once, and not in each run.
from mattekd.cli import main
from tests.release import interface, program

# Values for the settings that any text or number will not do for.
VALUES = {
    "passes": ["matting,segmentation", "codebook", "fusion"],
    "segmentation_labels": ["1,2"],
    "auxiliary_weights": ["0.5,0.25"],
    "backbone_weights": ["imagenet", "none", "classifier.pth"],
    "checkpoint": ["published", "start.pth"],
    "resume": ["auto", "earlier"],
    "extra_teachers": ["{second: other.pth}"],
    "distill_terms": ["{mine: {kind: cosine, taps: [f4], weight: 2}}"],
    "epoch_start": ["3"],
}
ANY = {int: "600", float: "0.375", str: "something"}


def write_interface(release, each_flag, recipes, resolve):
    """`resolve` turns the trainer's flags into a recipe for each stage."""
    assert Path(mattekd.__file__).is_relative_to(Path("release").resolve())
    command_lines = [
        [],
        ["--local_rank=0", "--local-rank=0", "--deepspeed", "--deepspeed-config=ds.json"],
        *each_flag,
        ["--passes", "unlabeled", "--unlabeled", "footage"],
        *(["--config", str(r), "--unlabeled", "footage"] for r in sorted(recipes.rglob("*.yaml"))),
        *(["--stages", str(recipes / folder)] for folder in ("bimatting", "binarize", "rvm")),
    ]
    described = {
        "commands": {name: interface.flags_of(name) for name in interface.COMMANDS[release]},
        "functions": {name: interface.arguments_of(name) for name in interface.FUNCTIONS[release]},
        "layouts": program.layouts(release),
        "settings": [[words, resolve(words)] for words in command_lines],
        "recipes": str(recipes),
    }
    Path("interface.json").write_text(json.dumps(described))


def write_inputs(synthetic, calibrated):
    synthetic.generate(Path("data"), size=64, clips=4, frames=4)
    Path("clip").mkdir()
    for number, frame in enumerate(synthetic.example_clip((96, 64), 3)):
        Image.fromarray(frame).save(f"clip/{number:04d}.png")
    Image.linear_gradient("L").resize((96, 64)).save("key.png")
    Path("huber.py").write_text(program.PLUGIN)
    terms = {"huber": {"delta": 2}, "codebook": {"file": "codebook.npy"}}
    Path("terms.yaml").write_text(yaml.safe_dump({"distill_terms": terms}))

    torch.manual_seed(1)
    calibrated("mobilenetv3", Path()).rename("teacher.pth")


def run_apart(words):
    run = multiprocessing.get_context("fork").Process(target=main, args=[words])
    run.start()
    run.join()
    assert run.exitcode == 0


def write_outputs(release, exports=()):
    for name, command in program.RUNS[release].items():
        run_apart(program.training(command, name, steps=2))
    for command in (
        "convert teacher.pth teacher.safetensors",
        "export --checkpoint teacher.pth --output teacher.onnx",
        "export --checkpoint teacher.pth --output fixed.onnx --size 96 64",
        "export --checkpoint distilled/checkpoint --output student.bits",
        *exports,
        "compose --foregrounds data/VideoMatte240K_JPEG_SD/valid --output test-set "
        "--backgrounds data/Backgrounds/valid --clips 1 --frames 2 --size 64 64",
        "evaluate --checkpoint teacher.pth --true-dir test-set --json scores.json",
        *(line.format(out=f"mattes/{name}") for name, line in program.MATTES[release].items()),
    ):
        if "bits" not in command or shutil.which("c++"):
            main(command.split())
    torch.save(program.results(release, Path()), "results.pt")
