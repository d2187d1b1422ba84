"""`mattekd distill`."""

import itertools
import json
import shutil

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import mattekd
from mattekd import cli
from mattekd.dataset.sources.labels import Labelled
from mattekd.export import timing
from mattekd.model import MattingNetwork, load_network
from mattekd.storage.weights import read_weights
from mattekd.workflows.footage import recipe, run, shape
from mattekd.workflows.footage.options import DistillOptions
from tests.support.jobs import changed
from tests.support.keyer import write_footage
from tests.support.processes import train


@pytest.fixture(autouse=True)
def fake_timer(request, monkeypatch):
    """A student's time follows from its size and its frames. The slow tests use the real clock."""
    if request.node.get_closest_marker("slow"):
        return

    def weights(network):
        return sum(parameter.numel() for parameter in network.parameters())

    def frame_times(cases, size, rounds):
        return [cost * (0.05 + (ratio or 1) ** 2) for cost, ratio in cases]

    monkeypatch.setattr(shape, "onnx_predictor", weights)
    monkeypatch.setattr(shape, "bits_predictor", lambda network: weights(network) / 2)
    monkeypatch.setattr(shape, "frame_times", frame_times)
    monkeypatch.setattr(timing, "_time", lambda case, _: 0.05 + (case[1] or 1) ** 2)
    monkeypatch.setattr(run, "seconds_beside_teacher", lambda footage: 0)
    for module in (recipe, run):
        monkeypatch.setattr(module, "seconds_a_frame", lambda *_: 0.01)


@pytest.fixture
def distill(keyer, people, tmp_path):
    def call(**given):
        flags = {"teacher": keyer, "footage": people, "output": tmp_path / "out"}
        flags |= {"speedup": 1.01, "minutes": 0.01} | given
        cli.main(["distill", *(f"--{name}={value}" for name, value in flags.items())])

    return call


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


def test_a_rounded_students_rates_fall_with_the_root_of_its_minutes(keyer, people, monkeypatch):
    shipped = recipe.as_written(recipe.shipped("recipes/footage-rounded.yaml"))
    monkeypatch.setattr(recipe, "_rounded", lambda *_: shipped)

    def plan(minutes, earlier=None):
        options = DistillOptions(
            teacher=keyer, footage=people, speedup=1.01, megabytes=1, minutes=minutes
        )
        return recipe.plan(options, load_network(keyer), (96, 64), None, earlier=earlier)

    short, long = plan(0.1), plan(40)  # The long one has 30,000 steps.
    for name in ("rounded_rate", "learning_rate_decoder"):
        assert short[name] == float(shipped[name]) == pytest.approx(10 * long[name])
        assert plan(80, earlier=long)[name] == long[name]


def test_a_narrowed_student_spends_its_gain_on_larger_frames(monkeypatch):
    def frame_times(cases, size, rounds):
        """A network's time is its last block's width times its pixels."""
        return [width * (ratio or 1) ** 2 for width, ratio in cases]

    monkeypatch.setattr(shape, "onnx_predictor", lambda network: network.widths["block16"])
    monkeypatch.setattr(shape, "frame_times", frame_times)
    narrow = shape.Shape("mobilenetv3_lean", {"block16": 240}, 128, 16)
    larger = shape.with_larger_frames(narrow, MattingNetwork("mobilenetv3"), (512, 288))
    assert larger == narrow._replace(frame_size=256)


def test_a_rounded_student_has_the_last_weights(distill, tmp_path, monkeypatch):
    wild = {"quantize": {"decoder": "w4"}, "rounded_rate": 10, "warmup_steps": 0}
    monkeypatch.setattr(recipe, "_rounded", lambda *_: wild | {"lr_schedule": "constant"})
    distill(megabytes=1)
    student, (last,) = read_weights(tmp_path / "out/student.pth"), tmp_path.glob("*/*/epoch-*.pth")
    assert changed(student, read_weights(tmp_path / "out/checkpoint/best-mad.pth"))
    assert not changed(student, read_weights(last))


@pytest.mark.filterwarnings("error:Pydantic serializer warnings")
def test_a_folder_follows_its_command_and_keeps_its_finished_student(
    distill, tmp_path, monkeypatch
):
    """Each start takes three steps, of an epoch each. Exports and reports have their own tests."""
    real = mattekd.train

    def three_steps(config, **own):
        own |= {"schedule_minutes": None, "batch_size_per_gpu": 4, "resolution_lr": 64}
        return real(config, **own | {"max_steps": next(steps)})

    steps = itertools.count(3, 3)
    monkeypatch.setattr(mattekd, "train", three_steps)
    monkeypatch.setattr(run, "_export", lambda *_: None)
    monkeypatch.setattr(run, "compare", lambda *_, **__: None)
    footage, out = write_footage(tmp_path / "footage", 0, 4, (64, 48)), tmp_path / "renamed"
    distill(footage=footage)
    trial = yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())

    (tmp_path / "out").rename(out)
    moved = {"footage": footage.rename(tmp_path / "moved"), "output": out, "minutes": 600}
    distill(**moved, labels=tmp_path / "shared")
    longer = yaml.safe_load((out / "recipe.yaml").read_text())
    assert longer["max_labelled_frames"] > 100 * trial["max_labelled_frames"]
    assert list((tmp_path / "shared").rglob("*.zip"))
    assert not (tmp_path / "out").exists()
    assert sorted(f.name for f in out.glob("checkpoint/epoch-*.pth")) == [
        "epoch-4.pth",
        "epoch-5.pth",
    ]

    student = (out / "student.pth").read_bytes()
    shutil.rmtree(out / "checkpoint")
    distill(**moved)
    with pytest.raises(SystemExit, match="checkpoints are gone"):
        distill(**moved | {"minutes": 700})
    Image.new("RGB", (64, 48)).save(tmp_path / "moved/new.png")
    with pytest.raises(SystemExit, match="the files of --footage have changed"):
        distill(**moved)
    assert (out / "student.pth").read_bytes() == student
    assert not (out / "checkpoint").exists()


@pytest.mark.slow
def test_int8_trains_with_roundings_and_reports_on_the_8_bit_file(distill, tmp_path):
    distill(footage=write_footage(tmp_path / "footage", size=(256, 144)), precision="int8")
    out = tmp_path / "out"
    assert yaml.safe_load((out / "recipe.yaml").read_text())["quantize"] == "int8"
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(out / "student.onnx").graph.node}
    rows = json.loads((out / "report.json").read_text())["rows"]
    assert rows[1]["file_bytes"] == (out / "student.onnx").stat().st_size
    assert rows[1]["mad"] < rows[-1]["mad"] / 2


@pytest.fixture
def planned(teacher, tmp_path):
    network = load_network(teacher)

    def plan(**given):
        options = DistillOptions(teacher=teacher, footage=tmp_path, output=tmp_path, **given)
        return recipe.plan(options, network, (512, 288), None)

    return plan


def test_a_binary_students_frames_grow_with_the_time_until_it_would_be_too_slow(planned):
    def side(minutes, speedup=1.01):
        settings = planned(precision="1bit", minutes=minutes, speedup=speedup)
        assert settings["resolution_lr"] == settings["frame_size"]
        return settings["frame_size"]

    short, longer, longest = map(side, (1, 20, 40000))
    assert short < longer < longest == 512
    assert side(40000, speedup=50) < longest


@pytest.mark.parametrize("speedup", [1.5, 4, 12, 40])
def test_a_float_student_has_the_speed_up_that_is_asked_for(planned, teacher, speedup):
    settings = planned(speedup=speedup)
    student = MattingNetwork(settings["model_variant"], widths=settings.get("widths"))
    cases = [(load_network(teacher), None), (student, settings["frame_size"] / 512)]
    slow, fast = shape.frame_times([(shape.onnx_predictor(n), ratio) for n, ratio in cases], 0, 0)
    assert slow / fast == pytest.approx(speedup, rel=0.08)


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


def test_a_users_weights_in_the_output_folder_are_spared(distill, keyer, tmp_path):
    (tmp_path / "out").mkdir()
    own = shutil.copy(keyer, tmp_path / "out/student.pth")
    with pytest.raises(SystemExit, match=r"student\.pth would be overwritten"):
        distill()
    assert own.read_bytes() == keyer.read_bytes()
