"""The parts of `mattekd compare` that need no network."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from mattekd import MattekdError
from mattekd.evaluation.comparison import Limits, Report, Row, entries, error_against_time
from mattekd.evaluation.comparison.models import Model
from mattekd.evaluation.comparison.selection import Selection, open_footage
from mattekd.evaluation.comparison.verdicts import infer_command, judge, with_one_rival_each
from mattekd.inference.predictors import Predictor, ResizingPredictor
from mattekd.media.footage import Excerpt, Footage, Piece
from tests.support import videos


def save(path, level, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(path)


def footage(*paths, true_dir=None, **limits):
    return Selection(*open_footage(paths, true_dir, "auto"), Limits(**limits))


def frames(found, clip, role="img"):
    return [layers[role] for run in clip.runs for layers in found.read(clip, run)]


def shapes(found):
    return {clip.name: (clip.length, clip.size) for clip in found.clips}


def test_videos_frames_and_photographs_are_told_apart_and_the_rest_is_named(tmp_path):
    videos.write_video(tmp_path / "talk.mp4", videos.counting_frames(7))
    for number in range(3):
        save(tmp_path / f"walk/{number}.png", 100 + number)
    save(tmp_path / "album/ann.jpg", 0, (1024, 600))
    save(tmp_path / "album/bob.jpg", 255)
    save(tmp_path / "icon.png", 0, (8, 8))
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    found = footage(tmp_path, frames=5)
    assert shapes(found) == {
        "talk.mp4": (5, (64, 48)),
        "walk": (3, (64, 48)),
        "album/ann.jpg": (1, (512, 300)),
        "album/bob.jpg": (1, (64, 48)),
    }
    assert [note.split(".")[0] for note in found.notes[:2]] == ["broken", "icon"]
    assert "left out 2 frames" in found.notes[2]
    files = footage(tmp_path / "talk.mp4", tmp_path / "album/bob.jpg", tmp_path / "walk", frames=0)
    assert {c.name: c.length for c in files.clips} == {"talk.mp4": 7, "album/bob.jpg": 1, "walk": 3}
    fewer = footage(tmp_path / "album", photographs=1)
    assert len(fewer.clips) == 1
    assert "left out 1 of 2 photographs" in fewer.notes[0]
    with pytest.raises(MattekdError, match=r"--footage: Cannot read .*broken\.mp4"):
        footage(tmp_path / "broken.mp4")


@pytest.mark.parametrize(("pictures", "mattes"), [("in", "true"), (".", "true"), ("img", "pha")])
def test_true_mattes_are_paired_by_name(tmp_path, pictures, mattes):
    videos.write_video(tmp_path / pictures / "talk.mp4", videos.numbered_frames(3))
    for number in range(3):
        save(tmp_path / mattes / f"talk_alpha/{number}.png", 100 + number)
    for name, level in (("ann", 30), ("bob", 200)):
        save(tmp_path / pictures / f"{name}.jpg", level)
        save(tmp_path / mattes / f"{name}_alpha.png", level)
    found = footage(tmp_path / pictures, true_dir=tmp_path / mattes)
    levels = {c.name: [f.max() for f in frames(found, c, "pha")] for c in found.clips}
    assert levels == {"talk": [100, 101, 102], "ann": [30], "bob": [200]}
    assert [videos.number_shown(f) for f in frames(found, found.clips[0])] == [0, 1, 2]


def test_of_a_test_set_only_the_inputs_are_footage(tmp_path):
    for clip in ("a", "b"):
        for layer, level in (("com", 10), ("fgr", 20), ("pha", 255)):
            for number in range(2):
                save(tmp_path / f"still/{clip}/{layer}/{number}.png", level)
    for found, layer in ((footage(tmp_path), "/com"), (footage(true_dir=tmp_path), "")):
        assert list(shapes(found)) == [f"still/a{layer}", f"still/b{layer}"]
        assert [frame.max() for frame in frames(found, found.clips[0])] == [10, 10]
    assert list(shapes(footage(tmp_path / "still/b", true_dir=tmp_path))) == ["still/b"]


def test_the_frames_scored_come_from_all_over_a_long_clip_or_from_the_given_pieces(tmp_path):
    videos.write_video(tmp_path / "long.mp4", videos.numbered_frames(240))
    found = footage(tmp_path, frames=50)
    shown = list(map(videos.number_shown, frames(found, found.clips[0])))
    assert shown == [*range(48, 73), *range(168, 193)]
    pieces = [Piece(0, range(10, 20)), Piece(0, range(200, 204))]
    (clip,) = Selection(Excerpt(Footage(tmp_path), pieces), None, Limits(frames=6)).clips
    assert clip.runs == [range(12, 18), range(200, 204)]


def test_foregrounds_alone_are_put_on_grey(tmp_path):
    save(tmp_path / "fgr/a/0.png", 228)
    save(tmp_path / "pha/a/0.png", 51)
    found = footage(true_dir=tmp_path)
    assert frames(found, found.clips[0])[0].max() == 148
    assert "plain grey" in found.notes[0]


def test_a_size_is_covered_and_cropped_without_stretching(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(20):
        (width, height), size = rng.integers(60, 200, 2), tuple(rng.integers(60, 200, 2).tolist())
        pixels = np.zeros((height, width), np.uint8)
        pixels[height // 2 - 8 : height // 2 + 8, width // 2 - 8 : width // 2 + 8] = 255
        Image.fromarray(pixels).save(tmp_path / "square.png")
        found = footage(tmp_path, size=size)
        (picture,) = frames(found, found.clips[0])
        assert picture.shape == (size[1], size[0], 3)
        scale = max(size[0] / width, size[1] / height)
        for places, side in zip(np.nonzero(picture[..., 0] > 127), size[::-1], strict=True):
            assert np.ptp(places) + 1 == pytest.approx(16 * scale, abs=2)
            assert places.mean() + 0.5 == pytest.approx(side / 2, abs=scale + 1)


class Costing(Predictor):
    def __init__(self, cost, long_side=512):
        self.cost, self.long_side = cost, long_side

    def default_ratio(self, size):
        return min(self.long_side / max(size), 1)

    def reset(self):
        pass

    begin = None


def timed(monkeypatch, teacher, student, refining=0, real=(512, 288)):
    def cost(predictor, ratio):
        if isinstance(predictor, ResizingPredictor):
            return predictor._inner.cost(ratio) - refining
        return predictor.cost(ratio)

    def times(cases, size, *_):
        return [cost(each, ratio or each.default_ratio(size)) for each, ratio in cases]

    monkeypatch.setattr(entries, "frame_times", times)
    models = [Model(n, Path(n), each, None) for n, each in (("t", teacher), ("s", student))]
    result = entries.time_entries(models, entries.Clock((512, 288), real))
    return result, *next(iter(result.rivals.items()))


@pytest.mark.parametrize("power", [1, 2, 3])
@pytest.mark.parametrize("milliseconds", [9, 16, 33, 80])
def test_a_rival_takes_its_models_time_whatever_the_curve(monkeypatch, power, milliseconds):
    teacher = Costing(lambda ratio: 5 + 90 * ratio**power)
    result, _, rival = timed(monkeypatch, teacher, Costing(lambda _: milliseconds + 9))
    assert result.milliseconds[rival] == pytest.approx(milliseconds + 9, rel=0.05)


def test_on_large_frames_the_rival_is_spared_a_slow_refiner(monkeypatch):
    teacher, student = Costing(lambda ratio: 50 + 1440 * ratio**2), Costing(lambda _: 22.5)
    result, _, rival = timed(monkeypatch, teacher, student, refining=50, real=(2048, 1152))
    assert result.name(rival) == "t resized to 256×144"
    assert result.milliseconds[rival] == pytest.approx(22.5)
    assert [entry.resizes for entry in result.entries if entry.role == "rival"] == [True, False]


def test_a_rival_keeps_pace_with_its_model_and_stays_within_reach(monkeypatch):
    teacher = Costing(lambda ratio: 5 + 90 * ratio**2)
    _, _, rival = timed(monkeypatch, teacher, Costing(lambda _: 13.1, long_side=256))
    assert [rival.ratio_at(size) for size in ((512, 288), (192, 256))] == [0.3, 0.6]
    result, _, rival = timed(monkeypatch, teacher, Costing(lambda _: 200))
    assert rival is result.entries[0]
    _, _, rival = timed(monkeypatch, teacher, Costing(lambda _: 1))
    assert int(288 * rival.ratio_at((512, 288))) == 16


def row(name, role, milliseconds, mad, **more):
    times = {"milliseconds": milliseconds, "speedup": milliseconds and 96 / milliseconds}
    scores = {"mad": mad, "dtssd": mad / 4, "mad_by_clip": [mad], "mad_by_frame": [mad, mad]}
    return Row(name=name, role=role, ratio=0.5, **times, **scores, **more)


def judged(mad, smaller_mad=40, name="student"):
    model, rival = row(name, "model", 16, mad), row("at 0.3", "rival", 16, 20, rival_of=name)
    smaller, constant = (
        row("at 0.25", "smaller", 11, smaller_mad),
        row("flat", "constant", None, 300),
    )
    rows = [row("teacher", "first", 96, 0), model, rival, smaller, constant]
    return judge(model, rival, rows, {each.name: f"run {each.name}" for each in rows}), rows


@pytest.mark.parametrize(
    ("mad", "smaller_mad", "outcome", "command", "words"),
    [
        (10, 40, "better", None, "10.0 against the rival's 20.0: 50 % less"),
        (19.6, 40, "level", "run at 0.3", "2 % less"),
        (30, 40, "worse", "run at 0.3", "50 % more"),
        (400, 40, "worse", "run at 0.3", "no better than flat"),
        (10, 5, "worse", "run at 0.25", "at 0.25 is no slower"),
    ],
)
def test_the_verdict_is_plain(mad, smaller_mad, outcome, command, words):
    verdict, _ = judged(mad, smaller_mad)
    assert (verdict.outcome, verdict.command, verdict.speedup) == (outcome, command, 6)
    assert verdict.headline.startswith("teacher" if outcome == "worse" else "student")
    assert words in " ".join(verdict.details)


@pytest.mark.parametrize(
    ("milliseconds", "mad", "taken", "outcome"),
    [(16.5, 15, "refined", "level"), (16.5, 25, "at 0.3", "better"), (30, 15, "at 0.3", "better")],
)
def test_the_rival_is_the_better_of_two_that_take_the_models_time(
    milliseconds, mad, taken, outcome
):
    _, rows = judged(15)
    rows.insert(3, row("refined", "rival", milliseconds, mad, rival_of="student"))
    verdict = judge(rows[1], rows[2], rows, {each.name: each.name for each in rows})
    assert (verdict.rival, verdict.outcome) == (taken, outcome)
    rows = with_one_rival_each(rows, [verdict])
    assert [each.role for each in rows[2:]] == ["rival", "smaller", "smaller", "constant"]
    assert rows[2].name == taken


@pytest.mark.parametrize("name", ["it's $(here) `now`.mp4", "-a b", "new\nline'\\\udcff.mp4"])
def test_a_shell_reads_the_names_in_the_command_as_they_are(name):
    entry = entries.Entry(Model("t", Path(name), Costing(None), 0.4), "first")
    clip = SimpleNamespace(size=(512, 288), scale=0.25, path=Path(name))
    script = f"mattekd() {{ printf '%s\\0' \"$@\"; }}; {infer_command(entry, clip)}"
    words = os.fsdecode(subprocess.check_output(["bash", "-c", script])).split("\0")
    assert Path(words[2]) == Path(words[4]) == Path(name)
    assert not words[2].startswith("-")
    assert words[5:7] == ["--downsample-ratio", "0.1"]


def test_the_plot_stands_alone_and_puts_a_better_model_below_its_rival():
    name = '<b>&"student"'
    verdict, rows = judged(10, name=name)
    about = {"has_true_mattes": False, "timed_size": (512, 288), "clips": [], "notes": []}
    content = json.loads(Report(verdicts=[verdict], rows=rows, **about).model_dump_json())
    svg = ElementTree.fromstring(error_against_time(content))
    dots = {
        dot[0].text.split(":")[0]: (float(dot.get("cx")), float(dot.get("cy")))
        for dot in svg.findall("{*}circle")
        if len(dot)
    }
    (x, y), rival, teacher = dots[name], dots["at 0.3"], dots["teacher"]
    assert dots["at 0.25"][0] < x == rival[0] < teacher[0]
    assert y == pytest.approx((rival[1] + teacher[1]) / 2, abs=0.1)


@pytest.mark.parametrize(("milliseconds", "labelled"), [(11.3, False), (16, True)])
def test_no_label_in_the_plot_lies_under_a_dot(milliseconds, labelled):
    verdict, rows = judged(21, smaller_mad=20)
    rows[1].milliseconds, rows[3].ratio = milliseconds, 0.25
    about = {"has_true_mattes": False, "timed_size": (512, 288), "clips": [], "notes": []}
    svg = ElementTree.fromstring(error_against_time(Report(verdicts=[verdict], rows=rows, **about)))
    texts = [each.text for each in svg.findall("{*}text")]
    assert ("0.25" in texts) == labelled
    assert "student: 6.0× as fast" in texts
