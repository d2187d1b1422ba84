"""`mattekd distill`."""

import json
import shutil

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from mattekd import cli
from mattekd.dataset.sources.labels import Labelled
from mattekd.model import load_network
from mattekd.storage.weights import read_weights
from mattekd.workflows.footage.options import DistillOptions
from mattekd.workflows.footage.recipe import plan
from tests.support.jobs import changed
from tests.support.keyer import write_footage
from tests.support.processes import train


@pytest.fixture
def distill(keyer, people, tmp_path):
    def run(**given):
        flags = {"teacher": keyer, "footage": people, "output": tmp_path / "out"}
        flags |= {"speedup": 1.01, "minutes": 0.01} | given
        cli.main(["distill", *(f"--{name}={value}" for name, value in flags.items())])

    return run


def test_one_video_gives_a_student_a_report_and_a_recipe_that_repeats_it(distill, tmp_path, capsys):
    footage, out = write_footage(tmp_path / "one", 1, 0, (256, 144), 40), tmp_path / "out"
    distill(footage=footage)
    printed = "".join(capsys.readouterr())
    assert "Stopped at step" not in printed
    report = json.loads((out / "report.json").read_text())
    assert [(clip["name"], clip["frames"]) for clip in report["clips"]] == [("0.mp4", 5)]
    student, constant = (report["rows"][index] for index in (1, -1))
    assert student["name"] == "student.onnx"
    assert student["mad"] < constant["mad"] / 2
    assert "student.onnx" in (out / "report.html").read_text()

    again = [f"--config={out / 'recipe.yaml'}", f"--log-dir={tmp_path / 'log'}", "--num-workers=0"]
    train([*again, f"--checkpoint-dir={tmp_path / 'again'}"]).succeed()
    repeated = read_weights(tmp_path / "again/best-mad.pth")
    assert not changed(read_weights(out / "student.pth"), repeated)

    with pytest.raises(SystemExit, match=r"holds a run with --speedup 1\.01, not 3"):
        distill(footage=footage, speedup=3)


@pytest.mark.slow
def test_int8_trains_with_roundings_and_reports_on_the_8_bit_file(distill, tmp_path):
    distill(footage=write_footage(tmp_path / "footage", size=(256, 144)), precision="int8")
    out = tmp_path / "out"
    assert yaml.safe_load((out / "recipe.yaml").read_text())["quantize"] == "int8"
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(out / "student.onnx").graph.node}
    rows = json.loads((out / "report.json").read_text())["rows"]
    assert rows[1]["file_bytes"] == (out / "student.onnx").stat().st_size
    assert rows[1]["mad"] < rows[-1]["mad"] / 2


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(("minutes", "side"), [(1, 160), (40000, 256)])
def test_a_binary_students_frames_grow_with_the_time(teacher, tmp_path, minutes, side):
    places = {"teacher": teacher, "footage": tmp_path, "output": tmp_path}
    options = DistillOptions(**places, speedup=1.01, minutes=minutes, precision="1bit")
    recipe = plan(options, load_network(teacher), (256, 144))
    assert (recipe["model_variant"], recipe["frame_size"]) == ("bimobilenet_small", side)
    assert recipe["resolution_lr"] == side


@pytest.mark.slow
def test_1bit_gives_a_packed_student_that_has_learnt(distill, tmp_path):
    footage, out = write_footage(tmp_path / "footage", size=(256, 144)), tmp_path / "out"
    with pytest.raises(SystemExit, match="--speedup 1000 is out of reach"):
        distill(footage=footage, precision="1bit", speedup=1000)
    distill(footage=footage, precision="1bit", minutes=2)
    rows = json.loads((out / "report.json").read_text())["rows"]
    assert rows[1]["file_bytes"] == (out / "student.bits").stat().st_size
    assert rows[1]["mad"] < rows[-1]["mad"] / 2
    assert load_network(out / "student.pth").variant == "bimobilenet_small"
    logged = map(json.loads, (out / "log/metrics.jsonl").read_text().splitlines())
    rates = [row["learning_rate/decoder"] for row in logged if "learning_rate/decoder" in row]
    assert rates[-1] < max(rates) / 5


@pytest.mark.slow
def test_more_minutes_carry_the_training_on(distill, tmp_path):
    footage, taken = write_footage(tmp_path / "footage", size=(256, 144)), []
    for minutes in (0.01, 0.01, 2):
        distill(footage=footage, minutes=minutes)
        taken.append(yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())["max_steps"])
    assert taken[0] == taken[1] < taken[2]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"speedup": 1000}, "--speedup 1000 is out of reach"),
        ({"speedup": 0.5}, "--speedup must be above 1"),
        ({"minutes": 0}, "--minutes must be above 0"),
        ({"minutes": "nan"}, "--minutes must be .*, not 'nan'"),
        ({"teacher": "missing.pth"}, "missing.pth does not exist"),
        ({"backgrounds": "missing"}, "missing is not a folder"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(distill, tmp_path, given, cause):
    with pytest.raises(SystemExit, match=cause):
        distill(**given)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("photographs", "cause"), [(0, "no pictures or videos"), (2, "too little")]
)
def test_too_little_footage_is_refused(distill, tmp_path, photographs, cause):
    with pytest.raises(SystemExit, match=cause):
        distill(footage=write_footage(tmp_path / "few", 0, photographs))


def test_footage_with_no_people_is_refused_and_does_not_claim_the_folder(distill, tmp_path):
    for name in ("empty", "still empty"):
        (tmp_path / name).mkdir()
        for number in range(3):
            Image.new("RGB", (256, 144 + number), (20, 120, 200)).save(
                tmp_path / name / f"{number}.png"
            )
        with pytest.raises(SystemExit, match=f"finds a person in only 0 of 2 samples of .*/{name}"):
            distill(footage=tmp_path / name)


def test_a_soft_matte_shows_a_person_who_is_not_clear_enough_to_paste():
    pha = np.zeros((40, 40, 1), np.uint8)
    pha[10:30, 10:30] = 200
    soft, faint = (Labelled(None, None, matte) for matte in (pha, pha // 2))
    assert (soft.has_person, soft.has_clear_person, faint.has_person) == (True, False, False)


@pytest.mark.slow
def test_the_whole_demo_ends_in_a_report(tmp_path):
    cli.main(["demo", f"--output={tmp_path}"])
    rows = json.loads((tmp_path / "distilled/report.json").read_text())["rows"]
    assert rows[1]["mad"] < rows[-1]["mad"] / 2
    assert "student.onnx" in (tmp_path / "distilled/report.html").read_text()


def test_a_users_weights_in_the_output_folder_are_spared(distill, keyer, tmp_path):
    (tmp_path / "out").mkdir()
    own = shutil.copy(keyer, tmp_path / "out/student.pth")
    with pytest.raises(SystemExit, match=r"student\.pth would be overwritten"):
        distill()
    assert own.read_bytes() == keyer.read_bytes()
