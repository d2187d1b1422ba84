import os
import threading
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference import matte_video
from mattekd.inference.in_torch import load_for_use, to_floats
from mattekd.inference.pipeline import behind, in_background
from mattekd.inference.sources import open_source
from mattekd.storage.weights import read_weights, write_weights
from tests.support.pictures import pan, photographs, save
from tests.support.videos import (
    counting_frames,
    frames_of,
    number_shown,
    numbered_frames,
    write_video,
)


def sound_of(path):
    with av.open(str(path)) as container:
        return [
            sum(frame.samples / frame.rate for frame in container.decode(track))
            for track in container.streams.audio
        ]


def assert_same_pictures(actual, expected, tolerance=2.5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.pixels.shape == theirs.pixels.shape
        assert abs(ours.pixels - theirs.pixels.astype(int)).mean() < tolerance


@pytest.mark.parametrize(
    ("name", "options", "suffix"),
    [
        ("film.mp4", {"rate": Fraction(24000, 1001), "sound": "aac"}, ".mp4"),
        ("phone.mov", {"rotation": -90, "sound": "pcm_s16le"}, ".mp4"),
        ("variable.mkv", {"times": [0, 40, 50, 300, 310, 700, 800, 900]}, ".mp4"),
        ("variable.mp4", {"times": [0, 40, 50, 300, 310, 700, 800, 900]}, ".mkv"),
        ("full range.mp4", {"pixels": "yuvj420p", "sound": "aac"}, ".webm"),
        ("odd.mkv", {"pixels": "yuv444p", "sound": "libopus"}, ".mp4"),
        ("odd.mp4", {"pixels": "yuv444p", "sound": "aac"}, ".mov"),
        ("broadcast.ts", {"sound": "aac"}, ".mkv"),
    ],
)
def test_a_video_keeps_its_frames_times_and_sound(constant, tmp_path, name, options, suffix):
    pictures = counting_frames(8, *((63, 47) if "odd" in name else (64, 48)))
    pictures[:, 32:] = (200, 40, 90)
    source = write_video(tmp_path / name, pictures, **options)
    (output,) = matte_video(
        constant[1], source, output_composition=tmp_path / f"out{suffix}", seq_chunk=3
    )
    before, after = frames_of(source), frames_of(output)
    assert_same_pictures(after, before)
    times = [[float(f.time - side[0].time) for f in side] for side in (after, before)]
    assert times[0] == pytest.approx(times[1], abs=1e-3)
    assert float(after[-1].duration) == pytest.approx(before[-1].duration, abs=2e-3)
    assert sound_of(output) == pytest.approx(sound_of(source), abs=0.05)
    assert after[0].pixels.shape[:2] == ((64, 48) if "phone" in name else pictures.shape[1:3])
    if "film" in name or "range" in name:
        ours, theirs = (open_source(path, None, Fraction(1)) for path in (output, source))
        assert ours.rate == theirs.rate
        assert (ours.colour.color_range == 2) == ("range" in name)


@pytest.mark.parametrize("name", ["out.webm", "out.mov", "frames"])
def test_real_alpha(constant, tmp_path, name):
    source = write_video(tmp_path / "in.mp4", counting_frames(3))
    matte_video(constant[0.6], source, output_composition=tmp_path / "out" / name)
    people = find_foregrounds(tmp_path / "out", stills=False)
    colour, alpha = (s.decode(s.frames[0], 1) for s in people.open(0, np.array([2])))
    assert people.colour.lengths.tolist() == [3]
    assert (alpha.mean(), colour[-1, -1, 0]) == pytest.approx((153, 8), abs=2)


def test_backgrounds_and_the_other_outputs(constant, tmp_path):
    source = write_video(tmp_path / "in.mp4", counting_frames(7))
    Image.new("RGB", (10, 30), (10, 20, 250)).save(tmp_path / "wall.png")
    write_video(tmp_path / "slow.mkv", 10 * counting_frames(3)[:, 16:, 16:], rate=5)

    def corners(alpha, name="out", **options):
        matte_video(constant[alpha], source, output_composition=tmp_path / name, **options)
        return np.array([frame.pixels[-1, -1] for frame in frames_of(tmp_path / name)], int)

    assert corners(0, "out.mp4")[0] == pytest.approx([120, 255, 155], abs=3)
    assert corners(0, background=tmp_path / "wall.png")[0].tolist() == [10, 20, 250]
    looped = corners(0, background=tmp_path / "slow.mkv")[:, 0]
    assert looped == pytest.approx([0, 0, 40, 40, 80, 80, 0], abs=2)
    others = {"output_alpha": tmp_path / "pha.mp4", "output_foreground": tmp_path / "fgr"}
    mixed = corners(0.6, background="100, 200, 0", **others)[5]
    assert mixed == pytest.approx([12 + 40, 12 + 80, 12], abs=2)
    assert frames_of(tmp_path / "pha.mp4")[0].pixels.mean() == pytest.approx(153, abs=1)
    assert_same_pictures(frames_of(tmp_path / "fgr"), frames_of(source), 1e-9)


def test_frames_share_a_state_and_photographs_do_not(teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(40, 56, 3), dtype=np.uint8)
    )
    for name in ("clip/9.png", "clip/10.png", "photos/a.png", "photos/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        picture.save(name)
    picture.resize((701, 333)).save("photos/b.jpg")
    for source in ("photos", "photos/a.png", "clip"):
        cli.main(["infer", f"--checkpoint={teacher}", f"--input-source={source}"])
    matte_video(teacher, "clip", output_composition="frames")

    def read(name):
        return np.asarray(Image.open(name))

    assert len(frames_of(tmp_path / "clip_matted.mp4")) == 2
    assert read("photos_matted/b.png").shape == (333, 701, 4)
    for name in ("photos_matted/a.png", "photos_matted/c.png", "frames/9.png"):
        assert (read(name) == read("a_matted.png")).all()
    assert (read("frames/10.png") != read("frames/9.png")).any()


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.webm"])
def test_a_cut_off_video_is_named_and_leaves_a_good_file_alone(constant, tmp_path, name):
    noise = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    source = write_video(tmp_path / name, noise, "libvpx" if "webm" in name else "libx264")
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    (tmp_path / "out.mp4").write_text("good")
    outputs = {"output_composition": tmp_path / "out.mp4", "output_alpha": tmp_path / "alpha"}
    with pytest.raises(MattekdError, match=f"{name}( is cut off|: Invalid data)"):
        matte_video(constant[1], source, **outputs)
    assert (tmp_path / "out.mp4").read_text() == "good"
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, "out.mp4"]
    assert not [t for t in threading.enumerate() if t.name.startswith("ThreadPool")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_source": "tone.wav"}, "tone.wav has no moving picture"),
        ({"input_source": "nowhere.mp4"}, "--input-source: nowhere.mp4 does not exist"),
        ({"checkpoint": "in.mp4"}, "--checkpoint: in.mp4 is (not a plain|damaged)"),
        ({"variant": "resnet50"}, "holds a mobilenetv3, not a resnet50"),
        ({"output_alpha": "in.mp4"}, "would be overwritten"),
        ({"output_alpha": "out.avi"}, "A video ends in .mp4"),
        ({"output_alpha": "out.png"}, "is one picture"),
        ({"background": "wall.jpg"}, "is not a file, or a colour"),
        ({"downsample_ratio": 0.1}, "less than 16 pixels"),
        ({"device": "cuda:99"}, "--device cuda:99 cannot be used"),
        ({"input_source": "~nobody-here/a.mp4"}, "a.mp4 does not exist"),
        ({"input_resize": (30000, 30000)}, "at most 120 million pixels"),
        ({"input_resize": (16400, 600)}, "that format ends at 16384"),
        ({"seq_chunk": 10**9}, "--seq-chunk must be at most 1024"),
        ({"input_source": ".", "output_alpha": "out.mp4"}, "must be a folder too"),
        ({"input_source": ".", "output_alpha": "."}, "would be overwritten"),
        ({"frame_rate": "fast"}, "--frame-rate must be"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input(constant, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "in.mp4", counting_frames(2))
    with av.open("tone.wav", "w") as container:
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), "s16", "mono")
        samples.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(samples))
    with pytest.raises(MattekdError, match=message):
        matte_video(**{"checkpoint": constant[1], "input_source": "in.mp4"} | options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mp4", "tone.wav"]


@pytest.mark.parametrize("source", ["photos/me.png", "photos"])
def test_no_frame_replaces_a_photograph(constant, tmp_path, source):
    (photo := tmp_path / "photos/me.png").parent.mkdir()
    Image.new("RGB", (32, 32), "orange").save(photo)
    before = photo.read_bytes()
    with pytest.raises(MattekdError, match="would be overwritten"):
        matte_video(constant[1], tmp_path / source, output_alpha=photo.parent)
    assert photo.read_bytes() == before


def test_each_video_of_a_folder_gets_the_result_it_would_get_alone(teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["a.mp4", "a.mov", "day 2/b.v2.mkv"]):
        write_video(tmp_path / "clips" / name, numbered_frames(6)[2 * number :][:2])
    cli.main(["infer", f"--checkpoint={teacher}", "--input-source=clips", "--num-workers=2"])
    found = sorted(str(p.relative_to("clips_matted")) for p in Path("clips_matted").rglob("*.*"))
    assert found == ["a_mov.mp4", "a_mp4.mp4", "day 2/b.v2.mp4"]
    matte_video(teacher, "clips", output_alpha="all", output_type="png_sequence")
    matte_video(teacher, "clips/day 2/b.v2.mkv", output_alpha="alone")
    assert Path("all/day 2/b.v2/0000.png").read_bytes() == Path("alone/0000.png").read_bytes()


def test_a_bad_video_costs_the_folder_no_other_result(constant, tmp_path):
    write_video(tmp_path / "b.mp4", numbered_frames(3))
    write_video(tmp_path / "a tiny.mp4", counting_frames(1, 8, 8))
    (tmp_path / "a broken.mp4").write_text("not a video")
    for _ in range(2):  # The first run's results are no input to the second.
        with pytest.raises(MattekdError, match=r"All was matted but .*broken.*tiny"):
            matte_video(constant[1], tmp_path, output_composition=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.mp4"]
    assert [number_shown(f.pixels) for f in frames_of(tmp_path / "out/b.mp4")] == [0, 1, 2]


def test_all_of_a_mixed_folder_is_matted(constant, tmp_path):
    write_video(tmp_path / "card/a.mp4", numbered_frames(2))
    save(tmp_path / "card/cover.jpg", photographs(1))
    save(tmp_path / "card/take/{}.png", pan(0, 3))
    save(tmp_path / "card/album/{}.png", photographs(2))
    matte_video(constant[1], tmp_path / "card", output_alpha=(out := tmp_path / "out"))
    found = {str(path.relative_to(out)) for path in out.rglob("*.*")}
    assert found == {"a.mp4", "cover.png", "take.mp4", "album/0.png", "album/1.png"}
    assert len(frames_of(out / "take.mp4")) == 3


def test_frames_beside_a_cover_are_still_one_clip(constant, tmp_path, caplog):
    save(tmp_path / "take/{}.png", pan(0, 3))
    save(tmp_path / "take/cover.jpg", photographs(1))
    matte_video(constant[1], tmp_path / "take", output_alpha=tmp_path / "out.mp4")
    assert len(frames_of(tmp_path / "out.mp4")) == 3
    assert "cover.jpg" in caplog.text
    matte_video(constant[1], tmp_path / "take", output_alpha=tmp_path / "out")
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"0", "1", "2", "cover"}


def test_a_bad_photograph_costs_the_folder_no_other_result(constant, tmp_path):
    save(tmp_path / "in/{}.jpg", photographs(3))
    (tmp_path / "in/0.jpg").write_bytes(b"")
    (tmp_path / "in/1.jpg").write_bytes((tmp_path / "in/1.jpg").read_bytes()[:-200])
    Image.new("RGB", (2000, 20)).save(tmp_path / "in/banner.png")
    with pytest.raises(MattekdError, match=r"All was matted but .*0\.jpg, .*1\.jpg, .*banner"):
        matte_video(constant[1], tmp_path / "in", output_alpha=tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["2.png"]


def test_a_stage_runs_ahead_but_not_far():
    made = []
    items = in_background(made.append(n) or n for n in range(100))
    assert next(items) == 0
    deadline = time.monotonic() + 60
    while len(made) < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    items.close()
    assert made == [0, 1, 2]


@pytest.mark.parametrize("failing", [0, 49])
def test_calls_behind_keep_their_order_and_their_errors(failing):
    made = []

    def call(number):
        made.append(1 / (number - failing) and number)

    def feed():
        with behind() as later:
            for number in range(50):
                later(call, number)

    with pytest.raises(ZeroDivisionError):
        feed()
    assert made == sorted(made)
    assert failing <= len(made) <= failing + 3


def test_the_stages_together_give_the_networks_matte(teacher, tmp_path):
    source = write_video(tmp_path / "in.mp4", example_clip((192, 128), 5))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        matte_video(teacher, source, output_alpha=tmp_path / "out", downsample_ratio=0.25)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    src = to_floats([frame.pixels for frame in frames_of(source)], torch.device("cpu"))
    expected = load_for_use(teacher)(src[None], downsample_ratio=0.25)[1][0, :, 0]
    written = np.array([Image.open(tmp_path / f"out/{n:04d}.png") for n in range(5)])
    assert written.std() > 0
    assert abs(written - 255 * expected.numpy()).max() < 0.6


def test_a_name_that_infer_chooses_spares_the_users_file_but_not_a_result(constant, tmp_path):
    Image.new("RGB", (32, 32), "orange").save(photo := tmp_path / "me.jpg")
    write_video(tmp_path / "clips/a.mov", counting_frames(2))
    for source, folder, name in (
        (photo, tmp_path, "me.png"),
        (tmp_path / "clips", tmp_path / "edits", "a.mp4"),
    ):
        for alpha in (0, 1):
            matte_video(constant[alpha], source, output_alpha=folder)
            assert frames_of(folder / name)[0].pixels.mean() == pytest.approx(255 * alpha, abs=1)
        (folder / name).write_bytes(photo.read_bytes())
        with pytest.raises(MattekdError, match=f"{name} is not an earlier result"):
            matte_video(constant[1], source, output_alpha=folder)
        assert (folder / name).read_bytes() == photo.read_bytes()


def test_what_is_left_out_is_named(constant, tmp_path, caplog):
    write_video(tmp_path / "in/day 2/a.mp4", counting_frames(2))
    Image.new("RGB", (32, 32)).save(tmp_path / "in/me.png")
    matte_video(constant[1], tmp_path / "in", output_alpha=tmp_path / "photos")
    assert (tmp_path / "photos/day 2/a.mp4").exists()
    matte_video(constant[1], tmp_path / "in", output_alpha=tmp_path / "clips", input_type="videos")
    assert f"Taking only the videos, and not {tmp_path}/in/me.png." in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--input-source", ""], "after --input-source is empty"),
        (["--input-source=in.mp4", "--output-alpha="], "--output-alpha is empty"),
        (["--input-source=pipe.mp4"], "is a pipe or a device"),
        (["--input-source=a.HEIC"], "convert it to PNG or JPEG"),
    ],
)
def test_a_slip_gives_one_line(constant, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe.mp4")
    Path("a.HEIC").touch()
    with pytest.raises(SystemExit, match=message):
        cli.main(["infer", f"--checkpoint={constant[1]}", *words])


def test_finite_weights_that_overflow_give_no_matte(constant, tmp_path):
    weights = read_weights(constant[1])
    huge = {key: torch.full_like(w, 1e30) for key, w in weights.items() if w.ndim == 4}
    write_weights(tmp_path / "w.pth", weights | huge)
    Image.new("RGB", (32, 32), "orange").save(tmp_path / "me.png")
    with pytest.raises(MattekdError, match="result is NaN"):
        matte_video(tmp_path / "w.pth", tmp_path / "me.png", output_alpha=tmp_path / "out.png")
    assert not (tmp_path / "out.png").exists()
