import base64
import io
import json
import shlex
import shutil
from html.parser import HTMLParser

import av
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.evaluation.comparison import Limits, compare
from mattekd.export.bits import encode
from mattekd.export.folding import fold
from mattekd.export.onnx import serialize_onnx
from mattekd.inference.in_torch import load_for_use
from mattekd.model import MattingNetwork
from tests.support import videos

ODD = "<img src=x onerror=alert(1)> & 'é'"


def run(*words):
    cli.main(list(map(str, words)))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.sources, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.sources += [(tag, value) for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def exported(teacher, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / f"{ODD}.onnx"
    path.write_bytes(serialize_onnx(load_for_use(teacher)))
    return path


def test_weights_and_an_export_are_compared_on_one_page(teacher, exported, tmp_path, capsys):
    videos.write_video(tmp_path / f"in/{ODD}.mp4", videos.numbered_frames(6, 96, 64))
    Image.new("RGB", (48, 64), "red").save(tmp_path / "in/photo.png")
    (output := tmp_path / "out").mkdir()
    (output / "student.pth").write_text("kept")
    flags = ["--footage", tmp_path / "in", "--max-frames=4", "--output", output]
    run("compare", teacher, f"{exported}@0.5", *flags)
    report = json.loads((output / "report.json").read_text())
    rows, (verdict,) = {row["name"]: row for row in report["rows"]}, report["verdicts"]
    assert (report["version"], report["timed_size"]) == (2, [96, 64])
    assert [clip["frames"] for clip in report["clips"]] == [4, 1]
    assert rows["teacher.pth"]["mad"] == 0
    # One network at one ratio, in two sessions, of which one is shared by several ratios.
    ours, same = rows[f"{ODD}.onnx@0.5"], rows["teacher.pth at ratio 0.5"]
    assert ours["mad_by_frame"] == pytest.approx(same["mad_by_frame"], abs=0.01)
    assert min(ours["mad_by_frame"]) > 0
    assert verdict["rival_mad"] == rows[verdict["rival"]]["mad"]
    assert (output / "student.pth").read_text() == "kept"

    page, printed = Page(output / "report.html"), capsys.readouterr().out
    for words in (verdict["headline"], f"{ODD}.mp4", "left out 2 frames"):
        assert words in page.text
    assert verdict["headline"] in printed
    assert all(source.startswith(("data:", "#")) for _, source in page.sources)
    assert sum(tag == "img" for tag, _ in page.sources) == 2 * 4
    film = base64.b64decode(dict(page.sources)["video"].partition(",")[2])
    with av.open(io.BytesIO(film)) as container:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)][:4]
    assert [time for time, _ in frames] == pytest.approx([0, 0.1, 0.2, 0.3])
    sources = (pixels[: len(pixels) // 2, :512] for _, pixels in frames)
    assert list(map(videos.number_shown, sources)) == [1, 2, 3, 4]


def test_a_composed_set_scores_as_in_evaluate(exported, data, tmp_path):
    sizes = ["--clips=2", "--frames=3", "--size", 96, 64]
    sources = [
        "--foregrounds",
        data / "VideoMatte240K_JPEG_SD",
        "--backgrounds",
        data / "Backgrounds",
    ]
    run("compose", *sources, *sizes, "--output", tmp_path / "set")
    metrics = ["--metrics", "pha_mad", "pha_dtssd", "--json", tmp_path / "scores.json"]
    run("evaluate", "--checkpoint", exported, "--true-dir", tmp_path / "set", *metrics)
    scores = json.loads((tmp_path / "scores.json").read_text())
    report = compare([exported], tmp_path / "set", tmp_path, true_dir=tmp_path / "set")
    first, constant = report.rows[0], report.rows[-1]
    assert [first.mad, first.dtssd] == pytest.approx(list(scores.values()), rel=1e-4)
    assert 0 < constant.mad <= 500
    assert [row.ratio for row in report.rows[:-1]] == [1, 0.75, 0.5, 0.375, 0.25]


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_packed_bits_lose_to_the_reference_whose_command_runs(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        (tmp_path / "a.bits").write_bytes(encode(fold(MattingNetwork("bimobilenet").eval())))
    photo = tmp_path / "my photo.png"
    Image.effect_noise((128, 128), 60).save(photo)
    report = compare(
        [f"{exported}@0.25", "a.bits"], [photo], tmp_path, limits=Limits(size=(64, 64))
    )
    (verdict,) = report.verdicts
    assert (verdict.outcome, verdict.rival_mad, verdict.dtssd) == ("worse", 0, None)
    assert verdict.command.endswith("--downsample-ratio 0.125")
    run(*shlex.split(verdict.command)[1:])
    assert (tmp_path / "my photo_matted.png").exists()


def test_a_name_that_is_not_text_reaches_every_report(exported, tmp_path):
    for layer in ("image", "mask"):
        (tmp_path / "set" / layer).mkdir(parents=True)
        Image.new("L", (32, 32), 200).save(tmp_path / "set" / layer / "caf\udce9.png")
    flags = ["--true-dir", tmp_path / "set"]
    run("evaluate", "--checkpoint", exported, *flags, "--worst", tmp_path / "worst.png")
    run("compare", exported, *flags, "--output", tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["clips"][0]["name"] == "caf\udce9"
    assert "caf\\udce9" in Page(tmp_path / "report.html").text


def test_a_clip_that_breaks_off_counts_for_nothing(exported, tmp_path):
    for clip in ("bad", "good"):
        (tmp_path / clip).mkdir()
        for number, pixels in enumerate(videos.counting_frames(3)):
            Image.fromarray(pixels).save(tmp_path / clip / f"{number}.png")
    (tmp_path / "bad/2.png").write_bytes(b"")
    report = compare([exported], tmp_path, tmp_path, input_type="frames")
    assert [clip.name for clip in report.clips] == ["good"]
    assert "bad is left out" in report.notes[0]
    assert all(row.mad == pytest.approx(sum(row.mad_by_frame) / 3) for row in report.rows)


def test_bad_input_is_named(exported, footage, tmp_path):
    (tmp_path / "file").touch()
    good = {"models": [exported], "footage": footage / "clip.mp4", "output": tmp_path / "out"}
    for change, words in (
        ({"footage": tmp_path}, "holds no pictures or videos"),
        ({"footage": tmp_path / "nowhere"}, "nowhere does not exist"),
        ({"footage": []}, "Give --footage"),
        ({"output": tmp_path / "file"}, "is not a folder"),
        ({"models": [tmp_path / "none.pth"]}, "none.pth does not exist"),
        ({"models": [exported, exported]}, "named twice"),
        ({"models": [f"{exported}@2"]}, "a ratio above 0 and at most 1"),
        ({"models": [f"{exported}@0.1"]}, "less than 16"),
    ):
        with pytest.raises(MattekdError, match=words):
            compare(**good | change)
    assert not (tmp_path / "out").exists()
