import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from mattekd import cli
from mattekd.evaluation.scoring import METRICS, Result
from mattekd.inference import matte_video
from tests.parity import FOLDER
from tests.parity.seeded import seeded_frames


def run(*words):
    cli.main(list(map(str, words)))


def save(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(np.asarray(frame, np.uint8)).save(folder / f"{number:04d}.png")


def evaluate(tmp_path, *more):
    folders = [f"--pred-dir={tmp_path}/pred", f"--true-dir={tmp_path}/true"]
    run("evaluate", *folders, "--json", tmp_path / "scores.json", *more)
    return json.loads((tmp_path / "scores.json").read_text())


@pytest.mark.parametrize("case", json.loads((FOLDER / "metrics.json").read_text()))
def test_folders_score_as_the_published_script_scored_them(tmp_path, case):
    true, noise = (seeded_frames(name, case["shape"], case["seed"]) for name in ("true", "pred"))
    for side, clip in (("pred", 0.7 * true + 0.3 * noise), ("true", true)):
        save(tmp_path / side / "set/clip/pha", (255 * clip[0, :2, 0]).round())
    both = evaluate(tmp_path)
    for path in tmp_path.glob("*/set/clip/pha/0001.png"):
        path.unlink()
    first = evaluate(tmp_path)
    second = {name: 2 * both[name] - first[name] for name in case["expected"]}
    assert second == pytest.approx(case["expected"], rel=1e-4)


def test_means_go_over_clips_and_then_over_frame_numbers():
    result = Result({"a": {"fgr_mse": [1, np.nan, 10]}, "b": {"fgr_mse": [3, np.nan]}})
    assert result.means() == {"fgr_mse": (2 + 10) / 2}


def test_reports(tmp_path, capsys):
    for clip, level in (("=cmd()", 51), ("b", 1)):
        for side, value in (("true", 0), ("pred", level)):
            save(tmp_path / side / clip / "pha", np.full((2, 8, 8), value))
            save(tmp_path / side / clip / "fgr", np.zeros((2, 8, 8, 3)))
    scores = evaluate(tmp_path, "--csv", tmp_path / "clips.csv", "--worst", tmp_path / "worst.png")
    assert list(scores) == list(METRICS)
    assert (scores["pha_mad"], scores["fgr_mad"]) == (pytest.approx(26 / 0.255), None)
    assert "101.961" in capsys.readouterr().out
    with (tmp_path / "clips.csv").open() as file:
        rows = {row["clip"]: float(row["pha_mad"]) for row in csv.DictReader(file)}
    assert rows == pytest.approx({"'=cmd()": 200, "b": 1 / 0.255})
    assert Image.open(tmp_path / "worst.png").getpixel((400, 100)) == (48, 14, 14)

    (tmp_path / "pred/b/pha/0001.png").unlink()
    with pytest.raises(SystemExit, match="pred/b/pha has no partner for 0001"):
        evaluate(tmp_path)


def test_a_composed_set_is_seeded_and_scores_checkpoints(data, teacher, tmp_path):
    def compose(name, seed):
        scenes = [data / "Backgrounds/valid", data / "BackgroundVideos/valid"]
        sources = ["--foregrounds", data / "ImageMatte/train", "--backgrounds", *scenes]
        sizes = ["--clips=1", "--frames=9", "--size", 64, 48]
        run("compose", *sources, *sizes, "--seed", seed, "--output", tmp_path / name)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.png"))]

    assert compose("true", 0) == compose("again", 0) != compose("other", 1)
    record = json.loads((tmp_path / "true/compose.json").read_text())
    assert (record["version"], list(record["clips"])) == (1, ["0_static/0000", "1_motion/0000"])
    com, fgr, pha = (
        np.asarray(Image.open(tmp_path / f"true/1_motion/0000/{layer}/00008.png"))
        for layer in ("com", "fgr", "pha")
    )
    assert (pha == 255).any()
    assert (com[pha == 255] == fgr[pha == 255]).all()
    with pytest.raises(SystemExit, match="exists"):
        compose("true", 0)

    for clip in record["clips"]:
        pred = tmp_path / "pred" / clip
        layers = {"output_alpha": pred / "pha", "output_foreground": pred / "fgr"}
        matte_video(teacher, tmp_path / "true" / clip / "com", input_type="frames", **layers)
    copy = shutil.copy(teacher, tmp_path / "copy.pth")
    both = tmp_path / "both.json"
    run("evaluate", "--checkpoint", teacher, copy, "--true-dir", tmp_path / "true", "--json", both)
    assert json.loads(both.read_text()) == dict.fromkeys(
        map(str, (teacher, copy)), evaluate(tmp_path)
    )
