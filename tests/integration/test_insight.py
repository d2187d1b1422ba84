"""What a run tells of its teachers and of its cost, and the control run without them."""

import json
import re

import pytest
from deepspeed.profiling.flops_profiler import get_model_profile

from mattekd.config.flags import parse_flags
from mattekd.console import show_messages
from mattekd.model.blocks.layers import BinaryConv2d
from tests.support.processes import zero
from tests.support.runs import run_here


@pytest.mark.parametrize(
    ("more", "teacher"), [([], None), (["--unlabeled=people"], "t.pth"), (["--inherit"], "t.pth")]
)
def test_no_distill_keeps_only_a_teacher_that_has_other_work(tmp_path, more, teacher):
    (tmp_path / "taught.yaml").write_text("teacher_checkpoint: t.pth")
    recipes = ["--config=recipes/distill/matting.yaml", f"--config={tmp_path / 'taught.yaml'}"]
    settings = parse_flags([*recipes, *more, "--no-distill"])[None]
    assert (settings.distill, settings.distill_terms) == (False, None)
    assert settings.as_json()["teacher_checkpoint"] == teacher


@pytest.mark.tiny
def test_the_teachers_engine_is_printed_and_recorded(flags, distilling, cluster, tmp_path, capsys):
    (tmp_path / "t.json").write_text(json.dumps(zero(0, "bf16")))
    show_messages()
    own = {"passes": "matting", "max_steps": 1, "teacher_deepspeed_config": tmp_path / "t.json"}
    run_here(cluster, flags(config=zero(0), **own, **distilling))
    assert re.search("^Teachers' engines: bf16, ZeRO 0$", capsys.readouterr().out, re.MULTILINE)
    start = json.loads((tmp_path / "run/log/starts.jsonl").read_text())
    assert start["teacher_deepspeed"]["bf16"]["enabled"]


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_deepspeeds_profiler_counts_a_binary_convolution(kernel, stride):
    layer, quiet = BinaryConv2d(4, 6, kernel, stride), {"print_profile": False, "as_string": False}
    _, products, _ = get_model_profile(layer, (1, 4, 8, 8), **quiet)
    assert products == 4 * 6 * kernel**2 * (8 // stride) ** 2
