"""Write what a user of the release has stored, into the current folder.

This runs on the release's code, so its private imports must not follow a move.
"""

import json
import multiprocessing
import shutil
from dataclasses import fields
from pathlib import Path

import torch
import yaml
from PIL import Image

import mattekd.training.stages  # Once, and not in each run.
from mattekd.cli import main
from mattekd.dataset import synthetic
from mattekd.training.flags import parse_flags
from mattekd.training.recipes import as_recipe, kind_of
from mattekd.training.settings import Settings, flag
from tests.release import interface, program
from tests.test_export import calibrated

# Values for the settings that any text or number will not do for, and the flags that they need.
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


def command_lines():
    """Yield the trainer's flags: none, each one with each of its choices, and each recipe."""
    yield []
    yield ["--local_rank=0", "--local-rank=0", "--deepspeed", "--deepspeed-config=ds.json"]
    for option in fields(Settings):
        name, kind = option.name, kind_of(option.name)
        needed = ["--distill"] if "teacher" in name or name == "distill_terms" else []
        if kind is bool:
            yield [flag(name)]
            yield [flag(name), f"--no-{flag(name)[2:]}"]
            continue
        for value in option.metadata["choices"] or VALUES.get(name) or [ANY[kind]]:
            yield [*needed, flag(name), value]
    yield ["--passes", "unlabeled", "--unlabeled", "footage"]
    for recipe in sorted(Path("release/recipes").rglob("*.yaml")):
        yield ["--config", str(recipe), "--unlabeled", "footage"]
    for folder in ("bimatting", "binarize", "rvm"):
        yield ["--stages", f"release/recipes/{folder}"]


def write_interface():
    described = {
        "commands": {name: interface.flags_of(name) for name in interface.COMMANDS},
        "functions": {name: interface.arguments_of(name) for name in interface.FUNCTIONS},
        "layouts": program.layouts(),
        "settings": [
            [words, [as_recipe(stage) for stage in parse_flags(words).values()]]
            for words in command_lines()
        ],
    }
    Path("interface.json").write_text(json.dumps(described))


def write_inputs():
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


def write_outputs():
    for name, command in program.RUNS.items():
        words = program.training(command, name, steps=2)
        run = multiprocessing.get_context("fork").Process(target=main, args=[words])
        run.start()
        run.join()
        assert run.exitcode == 0
    for command in (
        "convert teacher.pth teacher.safetensors",
        "export --checkpoint teacher.pth --output teacher.onnx",
        "export --checkpoint teacher.pth --output fixed.onnx --size 96 64",
        "export --checkpoint distilled/checkpoint --output student.bits",
        "compose --foregrounds data/VideoMatte240K_JPEG_SD/valid --output test-set "
        "--backgrounds data/Backgrounds/valid --clips 1 --frames 2 --size 64 64",
        "evaluate --checkpoint teacher.pth --true-dir test-set --json scores.json",
        *(command.format(out=f"mattes/{name}") for name, command in program.MATTES.items()),
    ):
        if "bits" not in command or shutil.which("c++"):
            main(command.split())
    torch.save(program.results(Path()), "results.pt")


if __name__ == "__main__":
    assert Path(mattekd.__file__).is_relative_to(Path("release").resolve())
    write_interface()
    write_inputs()
    write_outputs()
