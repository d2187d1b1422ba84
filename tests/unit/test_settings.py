import importlib.util
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from mattekd import MattekdError
from mattekd.config.flags import parse_flags
from mattekd.config.recipes import as_recipe
from mattekd.config.settings import SECTIONS, Settings, as_stored_today
from mattekd.engine.schedulers import rate_factor
from mattekd.training.distributed.launch import read_launch
from mattekd.training.setup.networks import refiner_rate
from tests.support.processes import ROOT

ALIASES = "[&d [&c [&b [" + "x," * 99 + "]" + ",*b" * 99 + "]" + ",*c" * 99 + "]" + ",*d" * 99 + "]"


def parse(*flags):
    return parse_flags(list(map(str, flags)))[None]


def test_the_published_flags_keep_their_names_and_defaults():
    published = """--learning-rate-backbone 1e-4 --learning-rate-aspp 2e-4 --dataset videomatte
        --learning-rate-decoder 2e-4 --learning-rate-refiner 0 --seq-length-lr 15 --epoch-end 16
        --resolution-lr 512 --resolution-hr 2048 --seq-length-hr 6 --downsample-ratio 0.25
        --num-workers 8 --epoch-start 0 --log-train-loss-interval 20 --distributed-port 12388
        --log-train-images-interval 500 --checkpoint-save-interval 500
        --distributed-addr localhost --deepspeed --local_rank=3"""
    assert parse(*published.split()) == parse("--learning-rate-refiner", 0)
    assert refiner_rate(parse()) == 0


def test_flags_win_over_the_recipe_and_the_recipe_over_defaults(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("learning-rate-aspp: 3e-4\nsync_bn: off\ntrain_hr: yes\nseed: 010\n")
    settings = parse("--config", recipe)
    assert (settings.learning_rate_aspp, settings.sync_bn) == (3e-4, "off")
    assert (settings.train_hr, settings.seed) == (True, 10)
    settings = parse("--seed", 0, "--config", recipe, "--no-train-hr")
    assert (settings.train_hr, settings.seed, settings.sync_bn) == (False, 0, "off")


def test_paths_and_lists_are_parsed_once():
    lists = {"passes": "matting, segmentation", "segmentation_categories": "Person, teddy bear"}
    stored = lists | {"prefix": "~/sets/", "log_dir": "~nobody-has-this", "resume": "auto"}
    stored |= {"checkpoint": "./published.pth", "auxiliary_weights": "0.4 0"}
    settings = Settings(**stored)
    assert settings.passes == ("matting", "segmentation")
    assert settings.segmentation_categories == ("person", "teddy bear")
    assert (settings.prefix, settings.log_dir) == (Path.home() / "sets", Path("~nobody-has-this"))
    assert (settings.resume, settings.checkpoint) == ("auto", Path("published.pth"))
    assert settings.auxiliary_weights == (0.4, 0)
    # Older checkpoints hold the text as it was typed.
    now = json.loads(json.dumps(settings.as_json()))
    assert all(as_stored_today(name, text) == now[name] for name, text in stored.items())


def test_lr_sets_the_rates_that_are_not_given_along_with_it(tmp_path):
    settings = parse("--config", "recipes/finetune.yaml", "--lr", 0.5, "--learning-rate-aspp", 0)
    assert (settings.learning_rate_backbone, settings.learning_rate_adapters) == (0.5, 0.5)
    assert settings.learning_rate_aspp == 0
    (tmp_path / "lr.yaml").write_text("learning_rate_aspp: 0\nlr: 1e-3")
    settings = parse("--config", tmp_path / "lr.yaml", "--learning-rate-decoder", 1)
    rates = [getattr(settings, f"learning_rate_{part}") for part in ("backbone", "aspp", "decoder")]
    assert rates == [1e-3, 0, 1]
    assert Settings(lr=0.5).learning_rate_decoder == 0.5


def test_terms_can_share_keys_through_an_alias():
    terms = "{l2: &shared {weight: 2, taps: f1}, cosine: {<<: *shared, taps: f2}}"
    parsed = parse("--distill", "--distill-terms", terms).distill_terms
    assert parsed["cosine"] == {"weight": "2", "taps": "f2"}


def test_every_setting_has_help_and_help_needs_no_torch():
    helps = [each["description"] for part in SECTIONS for each in part.describe().values()]
    assert all(text[0].isupper() and text.endswith(".") for text in helps)
    command = [sys.executable, "-X", "importtime", "-m", "mattekd", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--seq-length-lr N" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_settings_read_back(tmp_path, encoding):
    settings = Settings(prefix="données: #1", log_dir="null", sync_bn="off", max_minutes=1e-7)
    (tmp_path / "saved.yaml").write_text(as_recipe(settings), encoding, newline="\r\n")
    assert asdict(parse("--config", tmp_path / "saved.yaml")) == asdict(settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlearning_rate_backbon: 1", "line 2.*Did you mean 'learning_rate_backbone'"),
        ("seed: 1\nseed: 2", "given twice"),
        ("seed: [1]", "single value"),
        ("log_dir:", "'log_dir' is empty"),
        ("train_hr: maybe", "true or false"),
        ("seed: 1\n  a: b", "line 2 is not valid YAML"),
        ("seed:\N{NBSP}1\nmax_steps: 2", "no-break space"),
        ("- seed", "not a recipe"),
        ("passes: []", "'passes' is empty"),
        ("passes: [mating]", "Did you mean 'matting'"),
        ("passes: &a [*a]", "more than 8 levels"),
        pytest.param("seed: " + "[" * 5000, "more than 8 levels", id="deep"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
        pytest.param(f"passes: {ALIASES}", "over 50000 values", id="aliases"),
        pytest.param(f"? {ALIASES}\n: 1", "over 50000 values", id="aliases in a key"),
        ("version: 2", "this release reads 1"),
        ("seed: !!python/object/apply:os.getpid []", "single value"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(MattekdError, match=message):
        parse("--config", tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--distil", "Did you mean '--distill'"),
        ("--sync-bn nod", "Did you mean 'node'"),
        ("--seq-length-lr 0", "--seq-length-lr must be at least 1"),
        ("--learning-rate-aspp nan", "not 'nan'"),
        ("--resolution-lr 1000000", "at most 16384"),
        ("--batch-size-per-gpu 99999999999", "at most 100000"),
        ("--distributed-timeout 1e300", "at most 1000000000"),
        ("--auxiliary-weights 1,1,1,1,1", "at most 4"),
        ("--prefix=", "--prefix is empty"),
        ("--distill --distill-terms {}", "--distill-terms is empty"),
        ("--epoch-end 1.5", "a whole number"),
        ("--epoch-start 20", "must be above --epoch-start"),
        ("--teacher-checkpoint a.pth", "Add --distill"),
        ("--train-hr --resolution-hr 128", "at least 64"),
        ("--config nowhere.yaml", "Cannot read nowhere.yaml"),
        ("--stages recipes/rvm --resume run/ckpt", "use --resume auto"),
        ("--seed", "expected one argument"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(MattekdError, match=message):
        parse(*flags.split())


@pytest.mark.parametrize(
    ("folder", "frames"), [("rvm", [15, 50, 40, 40]), ("bimatting", [15, 20, 40, 20])]
)
def test_the_four_stages(folder, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Shipped recipes are found from anywhere.
    stages = list(parse_flags(["--stages", f"recipes/{folder}"]).values())
    assert [stage.seq_length_lr for stage in stages] == frames
    assert [(s.epoch_start, s.epoch_end) for s in stages] == [(0, 20), (20, 22), (22, 23), (23, 28)]
    assert [s.train_hr and refiner_rate(s) > 0 for s in stages] == [False, False, True, True]


def test_the_docs_table_is_current():
    spec = importlib.util.spec_from_file_location("table", ROOT / "scripts/settings_table.py")
    table = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(table)
    assert table.PAGE.read_text() == table.page(), "Run scripts/settings_table.py"


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("step", [0.5, 1, 1, 0.1, 0.01, 0.01]),
        ("polynomial", [0.5, 1, 1, 0.5**0.9, 0.1**0.9, 0]),
        ("cosine", [0.5, 1, 1, 0.5, math.sin(math.pi / 20) ** 2, 0]),
    ],
)
def test_schedules(schedule, expected):
    settings = Settings(lr_schedule=schedule, warmup_steps=2)
    assert [rate_factor(settings, i, 12) for i in (0, 1, 2, 7, 11, 99)] == pytest.approx(expected)


def test_launchers_variables():
    batch_script = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}
    assert read_launch(Settings(), batch_script).world_size == 1
    srun = batch_script | {
        "SLURM_PROCID": "5",
        "SLURM_LOCALID": "1",
        "SLURM_STEP_NUM_TASKS": "8",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "gpu[07-09,12],big1",
    }
    launch = read_launch(Settings(distributed_port=99), srun)
    assert (launch.rank, launch.local_rank, launch.address, launch.port) == (5, 1, "gpu07", 99)
    inner = {
        "RANK": "3",
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "a",
        "MASTER_PORT": "7",
    }
    launch = read_launch(Settings(distributed_addr="b"), srun | inner)
    assert (launch.rank, launch.local_rank, launch.address, launch.port) == (3, 0, "a", 7)


def test_messages_survive_an_ascii_terminal():
    code = (
        "from mattekd.console import *; show_messages(); logging.getLogger('mattekd').info('\\xd7')"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"\\xd7\n"
