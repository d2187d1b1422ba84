"""The two promises: a program written against a release keeps working, and its files open."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import mattekd
from mattekd import MattekdError
from mattekd.cli import main
from mattekd.config.flags import parse_flags  # Private: no command only shows the settings.
from mattekd.inference import export_bits, export_onnx, matte_video
from mattekd.model import load_network
from tests.release import interface, program
from tests.release.interface import FIRST, SECOND
from tests.support.processes import ROOT, Ranks, metrics

DROPPED_DEFAULTS = {"learning_rate_refiner": 0, "prefix": Path("data")}
"""CHANGELOG.md has an upgrade step for each."""

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
since_the_first = pytest.mark.parametrize("release", [FIRST])
since_the_second = pytest.mark.parametrize("release", [SECOND])


def each_of(commands):
    cases = [
        pytest.param(release, name, marks=[needs_compiler] * ("bits" in name))
        for release in commands
        for name in commands[release]
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


def pictures(folder):
    return np.stack([Image.open(path) for path in sorted(Path(folder).iterdir())]).astype(int)


def assert_same_matte(folder, name):
    expected = pictures(f"mattes/{name}")
    assert expected.std() > 2
    assert np.abs(pictures(folder) - expected).max() <= 1


def labels_in(folder):
    return [path.read_bytes() for path in folder.glob("labels/**/*.zip")]


def assert_labels_are_reused(before, after):
    """None is changed or lost, and no part of the footage has been labelled a second time."""
    old, new = labels_in(before), labels_in(after)
    assert len(old) > (program.VIDEOS + program.PHOTOGRAPHS) / 2
    assert set(old) <= set(new)
    assert len(set(new)) <= program.VIDEOS + program.PHOTOGRAPHS


def train(words):
    return Ranks(main, words).succeed()


def test_every_flag_keeps_its_values_choices_and_default(released):
    for command, flags in released["commands"].items():
        today = interface.flags_of(command)
        assert not flags.keys() - today.keys(), command
        assert all(name in flags for name in today if today[name]["required"]), command
        if command == "train":  # Its values are compared below, once parsed.
            continue
        for name, old in flags.items():
            new, where = today[name], f"{command} {name}"
            assert new["required"] <= old["required"], where
            assert new["values"] == old["values"] or old["values"] is None, where
            assert new["choices"] is None or set(old["choices"]) <= set(new["choices"]), where
            if new["default"] is None:  # The command may fill in the default that its help names.
                assert (old["default"] or "") in new["help"], where
            else:
                assert new["default"] == old["default"], where


def test_every_flag_and_recipe_of_the_trainer_means_what_it_did(released, tmp_path, monkeypatch):
    (tmp_path / "release").symlink_to(Path("release").resolve())
    monkeypatch.chdir(tmp_path)
    for name in ("ds.json", "something"):  # A DeepSpeed JSON is read with the flags.
        Path(name).write_text("{}")
    (defaults,), (_, old_defaults) = parse_flags([]).values(), released["settings"][0]
    for words, recipes in released["settings"]:
        for settings, recipe in zip(parse_flags(words).values(), recipes, strict=True):
            (tmp_path / "resolved.yaml").write_text(recipe)
            (expected,) = parse_flags(["--config", str(tmp_path / "resolved.yaml")]).values()
            for name, old in DROPPED_DEFAULTS.items():
                if getattr(settings, name) is None and getattr(expected, name) == old:
                    expected = replace(expected, **{name: None})
            assert settings == expected, words
            assert (settings == defaults) == ([recipe] == old_defaults), words


def test_a_shipped_recipes_name_gives_todays_copy_which_does_the_same_job(released):
    folder = Path(released["recipes"])
    recipes = sorted(folder.rglob("*.yaml"))
    assert recipes
    for recipe in recipes:
        name = recipe.relative_to(folder.parent)
        by_name, todays, old = (
            parse_flags([f"--config={path}", "--unlabeled=footage"])[None]
            for path in (name, ROOT / "mattekd" / name, recipe)
        )
        assert by_name == todays, name
        for setting in ("model_variant", "passes", "dataset", "distill", "train_hr"):
            assert getattr(by_name, setting) == getattr(old, setting), name


def test_every_function_keeps_its_arguments(released):
    for function, arguments in released["functions"].items():
        today = interface.arguments_of(function)
        assert all(name in arguments for name in today if today[name]["default"] is None), function
        for name, old in arguments.items():
            for key, value in old.items():
                assert value in (None, today[name][key]), f"{function}: {name}"


def test_the_python_api_gives_the_same_results(release, stored, released):
    assert program.layouts(release) == released["layouts"]
    results, expected = program.results(release, stored), torch.load("results.pt")
    for name in expected:
        tolerance = 1 if name.startswith("teacher.") else 1e-4  # A stream gives bytes.
        if name == "teacher.pth":  # As CHANGELOG.md says, the frame is kept away from the edge.
            old, kept = torch.stack(expected[name]), torch.stack(results[name])[..., 3] % 255 == 0
            old[..., :3][kept] = results["frames"][kept]
            expected[name] = list(old)
        torch.testing.assert_close(results[name], expected[name], rtol=1e-4, atol=tolerance)
    with pytest.raises(MattekdError, match=r"missing\.pth"):
        load_network("missing.pth")


def test_an_engine_checkpoint_and_its_plain_weights_open_whole(stored, tmp_path):
    expected = torch.load("distilled/checkpoint/epoch-0.pth")
    main(["convert", "distilled/checkpoint", str(tmp_path / "student.pth")])
    torch.testing.assert_close(torch.load(tmp_path / "student.pth"), expected, rtol=0, atol=0)
    for path in ("", "step-00000002", "epoch-0.pth"):
        network = load_network(f"distilled/checkpoint/{path}")
        torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


@each_of(program.RUNS)
def test_a_run_resumes_with_its_adapters_and_its_optimizer(release, stored, tmp_path, name):
    folder = shutil.copytree(stored / name, tmp_path / name)
    words = program.training(program.RUNS[release][name], folder, steps=3)
    codebook = [f"--codebook={tmp_path / 'new.npy'}"] if name == "codebook" else []
    changes = [line for line in train(words + codebook).splitlines() if "Changed" in line]
    moved_flags = "-dir", "-steps", "--codebook ", "--labels "
    assert all(any(word in line for word in moved_flags) for line in changes)
    if name == "labelled":
        assert_labels_are_reused(stored / name, folder)
    assert len(metrics(folder)) == len(metrics(stored / name)) + 1

    def before_and_after(part):
        old = load_file(stored / name / f"checkpoint/step-00000002/{part}.safetensors")
        new = load_file(folder / f"checkpoint/step-00000003/{part}.safetensors")
        assert old
        return [(key, old[key], new[key]) for key in old]

    moved = [(new - old).abs().max() for _, old, new in before_and_after("adapters")]
    assert 0 < max(moved) < 0.02  # One step of Adam, at a rate of 0.01 or less.
    for key, old, new in before_and_after("optimizer"):
        if key.startswith("step/") and old > 0:
            assert new == old + 1, key
        elif key.startswith("exp_avg_sq/"):  # It keeps 0.999 of itself, whatever the gradient.
            assert (new >= 0.998 * old).all(), key


def test_plain_weights_bring_their_adapters(stored, tmp_path):
    words = program.training(program.RUNS[FIRST]["distilled"], tmp_path, steps=1)
    train([*words, "--checkpoint=distilled/checkpoint/epoch-0.pth", "--seed=2"])
    old, new = (
        load_file(folder / "checkpoint/epoch-0.adapters.safetensors")
        for folder in (stored / "distilled", tmp_path)
    )
    torch.testing.assert_close(new, old, rtol=0, atol=0.002)


@since_the_first
def test_a_codebook_and_a_plugin_teach(stored, tmp_path):
    train(program.training(program.OWN_TERM, tmp_path, steps=1))
    (row,) = metrics(tmp_path)
    assert row["distill_lr/codebook/f4"] > 0
    assert row["distill_lr/huber/f2"] > 0


def train_with_the_documented_plugins(folder):
    portraits = lraspp_mobilenet_v3_large(num_classes=1, weights_backbone=None)
    torch.save(portraits.state_dict(), folder / "portraits.pth")
    places = {"unlabeled": Path("footage").resolve(), "prefix": Path("data").resolve()}
    plugins = sorted(Path().resolve().glob("documented_*.py"))
    assert len(plugins) == 4
    steps = []
    with contextlib.chdir(folder):
        result = mattekd.train(
            plugin=plugins,
            callback=lambda step, values: steps.append(step),
            **places,
            model_variant="slim",
            optimizer="lion",
            teacher_checkpoint="portraits",
            passes=["unlabeled"],
            resolution_lr=64,
            seq_length_lr=1,
            num_workers=0,
            max_steps=1,
        )
        assert (result.step, result.finished, result.stop_reason) == (1, True, None)
        assert steps
        assert result.best_scores["valid_pha_mad"] <= result.scores["valid_pha_mad"]
        for weights in (
            result.weights,
            result.best_weights["valid_pha_mad"],
            result.checkpoint_dir,
        ):
            assert load_network(weights).widths["deepest"] == 64
        assert (result.log_dir / "metrics.jsonl").exists()


@since_the_second
def test_the_documented_plugins_train_from_python(stored, tmp_path):
    Ranks(train_with_the_documented_plugins, tmp_path).succeed()


@since_the_second
def test_a_finished_distill_folder_keeps_its_student_its_labels_and_its_report(stored, student):
    left = stored / "student-as-left"
    train(program.distilling(minutes=0.01))
    weights = (torch.load(folder / "student.pth") for folder in (student, left))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert_labels_are_reused(left, student)
    old, new = (json.loads((folder / "report.json").read_text()) for folder in (left, student))
    assert old.keys() <= new.keys()
    for part in ("rows", "clips", "verdicts"):
        assert old[part][0].keys() <= new[part][0].keys()
    with pytest.raises(SystemExit, match="--speedup"):
        main([*program.distilling(minutes=0.01), "--speedup=3"])


@pytest.mark.slow
@since_the_second
def test_more_minutes_carry_a_distill_folder_on(stored, student):
    left = stored / "student-as-left"
    train(program.distilling(minutes=2))
    before, after = metrics(left), metrics(student)
    assert after[: len(before)] == before
    assert after[-1]["step"] > before[-1]["step"]
    assert_labels_are_reused(left, student)


@each_of(program.MATTES)
def test_each_kind_of_file_gives_the_same_matte(release, stored, tmp_path, name):
    main(program.MATTES[release][name].format(out=tmp_path / "alpha").split())
    assert_same_matte(tmp_path / "alpha", name)


def test_a_composed_set_gives_the_same_scores(stored, tmp_path):
    scores = tmp_path / "scores.json"
    main(f"evaluate --checkpoint teacher.pth --true-dir test-set --json {scores}".split())

    def assert_holds(new, old):
        if not isinstance(old, dict):
            assert new == pytest.approx(old, rel=1e-3)
            return
        for key in old:
            assert_holds(new[key], old[key])

    assert_holds(*(json.loads(path.read_text()) for path in (scores, stored / "scores.json")))


@since_the_first
def test_the_commands_run_with_all_their_flags(stored, released, tmp_path):
    commands = [
        "infer --checkpoint teacher.pth --input-source clip --output-composition {out}/com.mp4 "
        "--output-alpha {out}/pha.mp4 --output-foreground {out}/fgr.mp4 --output-type video "
        "--output-video-mbps 1 --background white --downsample-ratio 1 --input-resize 96 64 "
        "--input-type frames --frame-rate 10 --seq-chunk 2 --device cpu --variant mobilenetv3 "
        "--keyframe 1=key.png --keyframe-reach 1 --fusion-checkpoint fusion/checkpoint "
        "--disable-progress",
        "compose --foregrounds data/ImageMatte/valid --backgrounds data/BackgroundVideos/valid "
        "--output {out}/set --clips 1 --frames 2 --size 64 64 --seed 3",
        "evaluate --pred-dir test-set --true-dir test-set --json {out}/a.json --csv {out}/a.csv",
        "evaluate --checkpoint teacher.pth --true-dir test-set --metrics pha_mad fgr_mse "
        "--worst {out}/worst.png --downsample-ratio 1 --device cpu",
        "export --checkpoint teacher.pth --output {out}/a.onnx --size 96 64 --downsample-ratio 1 "
        "--precision fp32",
        "check-data --prefix data --passes matting --resolution-lr 64 --seq-length-lr 2 "
        "--num-workers 0 --sample 2 --sheet {out}/sheet.png",
        "taps mobilenetv3 decoder.* --resolution 64",
    ]
    for command in commands:
        main(command.format(out=tmp_path).split())
    written = "a.csv a.json a.onnx com.mp4 fgr.mp4 pha.mp4 set sheet.png worst.png"
    assert set(written.split()) <= {path.name for path in tmp_path.iterdir()}
    for name in {command.split()[0] for command in commands}:
        used = {word for line in commands if line.startswith(name) for word in line.split()}
        assert {flag for flag in released["commands"][name] if "--" in flag} - used == {"--help"}


@needs_compiler
@since_the_first
def test_the_functions_of_inference_run(stored, tmp_path):
    alpha = tmp_path / "alpha"
    options = {"keyframes": {1: "key.png"}, "keyframe_reach": 2, "progress": False}
    written = matte_video("teacher.pth", "clip", output_alpha=alpha, input_type="frames", **options)
    assert written == [alpha]
    assert_same_matte(alpha, "keyframe")
    export_onnx("teacher.pth", tmp_path / "a.onnx", size=(96, 64))
    export_bits("distilled/checkpoint", tmp_path / "a.bits")
    for name, export in (("fixed_onnx", "a.onnx"), ("bits", "a.bits")):
        matte_video(tmp_path / export, "clip", output_alpha=tmp_path / name, input_type="frames")
        assert_same_matte(tmp_path / name, name)
