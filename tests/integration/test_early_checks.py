"""`check-data`, `--dry-run` and the trainer agree, and what would end a run ends it at once."""

import shutil

import pytest
import yaml

from mattekd import MattekdError, cli
from mattekd.config.flags import parse_flags
from mattekd.config.recipes import shipped
from mattekd.console import show_messages
from mattekd.dataset.checks import spot_check
from mattekd.training.checks.data import sets_of
from mattekd.training.distributed.stopping import Stopper
from mattekd.training.stages import run_stages

RECIPES = shipped("recipes/demo.yaml").parent
TINY = ["--resolution-lr=64", "--seq-length-lr=2"]


def check_data(tmp_path, *words):
    cli.main(list(map(str, ["check-data", *TINY, f"--sheet={tmp_path}/sheet.png", *words])))


@pytest.fixture
def run(flags, cluster, tmp_path):
    """Return a function that runs stages, each given as its settings, in this process."""

    def run(*stages, **settings):
        (tmp_path / "stages").mkdir(exist_ok=True)
        for number, stage in enumerate(stages, 1):
            (tmp_path / f"stages/{number}.yaml").write_text(yaml.dump(stage))
        show_messages()
        parsed = parse_flags([*flags(**settings), f"--stages={tmp_path}/stages"])
        run_stages(parsed, cluster, Stopper(cluster, [], None), lambda step, values: None)

    return run


@pytest.mark.parametrize("recipe", sorted(path.name for path in RECIPES.iterdir()))
def test_check_data_reads_what_each_shipped_recipe_trains_on(data, tmp_path, recipe):
    words = ["--stages", f"recipes/{recipe}", "--prefix", tmp_path]
    with pytest.raises(SystemExit, match=r"problem|needs --unlabeled"):
        check_data(tmp_path, *words)
    on_footage = recipe.startswith(("pretrain", "footage"))
    more = ["--unlabeled", data / "Backgrounds"] if on_footage else []
    check_data(tmp_path, *words, *more, "--prefix", data, "--sample=1")
    assert (tmp_path / "sheet.png").exists()


def test_a_later_stages_missing_set_is_found_by_all_three(run, own_data, tmp_path, capsys):
    shutil.rmtree(own_data / "ImageMatte")
    stages = {}, {"dataset": "imagematte"}
    for dry_run in (False, True):
        with pytest.raises(MattekdError, match="Stage 2: --dataset imagematte needs"):
            run(*stages, prefix=own_data, dry_run=dry_run, passes="matting")
    assert not (tmp_path / "run").exists()
    with pytest.raises(SystemExit, match="1 problem"):
        check_data(tmp_path, "--prefix", own_data, "--stages", tmp_path / "stages", "--sample=1")
    assert "Problem: 2: --dataset imagematte needs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"distill": True, "teacher_checkpoint": "nowhere.pth"}, "Cannot read nowhere"),
        ({"model_variant": "bimobilenet"}, "the earlier stage's network does not fit"),
    ],
)
def test_a_stage_that_cannot_start_stops_the_first(run, tmp_path, later, message):
    with pytest.raises(MattekdError, match=f"Stage 2: .*{message}"):
        run({}, later)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("folder", ["log_dir", "checkpoint_dir"])
def test_a_dry_run_finds_a_folder_that_cannot_be_written(run, tmp_path, folder):
    (tmp_path / "notes").touch()
    with pytest.raises(MattekdError, match=f"--{folder[:-4]}-dir: Cannot write .*not a folder"):
        run({}, dry_run=True, **{folder: tmp_path / "notes"})


def test_a_dry_run_takes_stages_that_need_an_earlier_ones_result(run, tmp_path, capsys):
    taught = {"distill": True, "teacher_checkpoint": str(tmp_path / "run/ckpt/1")}
    run({"passes": "matting"}, taught, {"passes": "fusion"}, dry_run=True, passes=None)
    output = capsys.readouterr().out
    assert "Stage 2 needs an earlier one's result" in output
    assert "fusion pass: peak memory" in output


@pytest.mark.parametrize(
    ("spoilt", "name"),
    [
        ("VideoMatte*/valid/pha/*/*", "valid"),
        ("Backgrounds/valid/*", "valid"),
        ("BackgroundVideos/train/*/*", "lr"),
        ("Supervisely*/seg/*", "seg_image"),
    ],
)
def test_an_unreadable_folder_is_refused_at_the_start(own_data, spoilt, name):
    for path in own_data.glob(spoilt):
        path.write_text("damaged")
    sets = sets_of(parse_flags([*TINY, f"--prefix={own_data}"])[None])
    with pytest.raises(MattekdError, match=rf"In the {name} set: .* beside 0 good samples"):
        spot_check(sets, 0.01)


def test_one_unreadable_file_is_refused_only_if_none_is_allowed(own_data):
    (own_data / "Backgrounds/train/0001.jpg").write_text("damaged")
    sets = sets_of(parse_flags([*TINY, f"--prefix={own_data}"])[None])
    spot_check(sets, 0.01)
    with pytest.raises(MattekdError, match=r"0001\.jpg.* 1 unreadable file\(s\) beside 3"):
        spot_check(sets, 0)


def test_a_pass_that_cannot_run_gets_a_notice(footage, tmp_path, capsys):
    check_data(
        tmp_path, "--unlabeled", footage, "--train-hr", "--auxiliary-weights=1", "--sample=1"
    )
    output = capsys.readouterr().out
    assert "--train-hr is not used" in output
    assert "--auxiliary-weights is not used" in output


def test_check_data_replaces_no_file_of_the_users(own_data, tmp_path, capsys):
    with pytest.raises(SystemExit, match="is an input"):
        check_data(
            tmp_path, "--prefix", own_data, "--sheet", own_data / "Backgrounds/train/0000.jpg"
        )
    for number in range(25):
        (own_data / f"Backgrounds/train/bad{number}.jpg").write_text("damaged")
    (tmp_path / "sheet.txt").write_text("notes")
    with pytest.raises(SystemExit, match="25 problem"):
        check_data(tmp_path, "--prefix", own_data, "--passes=matting", "--disable-validation")
    assert (tmp_path / "sheet.txt").read_text() == "notes"
    assert capsys.readouterr().out.count("Problem: ") == 25
