"""The commands' flags."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mattekd import cli
from mattekd.cli import compare, evaluate, infer, taps
from mattekd.evaluation.scoring import METRICS
from mattekd.inference.options import InferOptions
from tests.release.interface import COMMANDS, SECOND

HELP_OF_ALL = """
import contextlib, sys
from mattekd.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "numpy", "cv2"} & set(sys.modules)
"""


@pytest.fixture
def parsed(monkeypatch):
    def parse(module, *words):
        calls = []
        monkeypatch.setattr(module, "run", calls.append)
        cli.main([module.__name__.rpartition(".")[2], *words])
        return calls[0]

    return parse


def test_help_loads_no_torch_numpy_or_opencv():
    shown = subprocess.check_output(
        [sys.executable, "-c", HELP_OF_ALL, *COMMANDS[SECOND]], text=True
    )
    assert shown.count("usage: ") == len(COMMANDS[SECOND])
    assert "--size W H" in shown
    assert "The default is 512 288." in " ".join(shown.split())


def test_the_flags_of_infer_are_the_arguments_of_matte_video(parsed):
    words = ["--checkpoint=~/a.pth", "--input-source=b", "--input-resize", "64", "32"]
    words += ["--keyframe=3=c.png", "--keyframe=5=d=e.png", "--disable-progress"]
    keyframes = {3: "c.png", 5: Path("d=e.png")}
    assert parsed(infer, *words) == InferOptions(
        Path.home() / "a.pth", "b", input_resize=[64, 32], keyframes=keyframes, progress=False
    )
    assert parsed(infer, *words[:2]).progress


def test_lists_and_positional_arguments(parsed):
    options = parsed(compare, "a", "b@0.5", "--footage", "c d", "e,f", "--footage", "g")
    assert options.models == ["a", "b@0.5"]
    assert [path.name for path in options.footage] == ["c d", "e,f", "g"]
    assert parsed(taps, "resnet50").pattern == "**"
    assert parsed(evaluate, "--true-dir=a").metrics == METRICS


def test_a_name_that_is_not_text_is_kept(parsed):
    name = os.fsdecode(b"caf\xe9.png")
    options = parsed(infer, "--checkpoint=a", f"--input-source={name}", f"--background={name}")
    assert options.input_source.name == options.background == name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluate --true-dir a", "either --pred-dir or --checkpoint"),
        ("evaluate --true-dir a --pred-dir b --checkpoint c", "either --pred-dir or --checkpoint"),
        ("evaluate --true-dir a --pred-dir b --metrics pha_mab", "Did you mean 'pha_mad'"),
        ("export --checkpoint a --output b.bits --outputs alpha", "for ONNX only"),
        ("compare a b --size 64 wide", "--size must be a whole number, not 'wide'"),
        ("check-data --sample 0", "--sample must be at least 1"),
        ("doctor --distributed-timeout 0", "--distributed-timeout must be above 0"),
        ("demo --steps 0", "--steps must be at least 1"),
    ],
)
def test_a_wrong_flag_is_named(words, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(words.split())
