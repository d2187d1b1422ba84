"""No name that mattekd chooses costs the user a file, and no folder mixes two results."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.inference import matte_video
from mattekd.storage.outputs import is_ours
from tests.support.videos import counting_frames, write_video


@pytest.fixture(autouse=True)
def _with_footage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(Path("talk.mp4"), counting_frames(2))
    Path("photos").mkdir()
    for name in ("me.jpg", "photos/a.jpg", "photos/b.jpg"):
        Image.new("RGB", (32, 32), "orange").save(name)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("infer --checkpoint {net} --input-source talk.mp4", "talk_matted.mp4"),
        ("infer --checkpoint {net} --input-source me.jpg", "me_matted.png"),
        ("infer --checkpoint {net} --input-source photos", "photos_matted/b.png"),
        ("infer --checkpoint {net} --input-source talk.mp4 --output-alpha out", "out/0001.png"),
        ("compare {net} {net}@0.5 --footage talk.mp4", "report/report.html"),
        ("check-data --prefix {data} --passes matting --sample 1", "check-data.png"),
    ],
)
def test_a_chosen_name_replaces_a_result_but_not_the_users_file(keyer, data, command, result):
    words = command.format(net=keyer, data=data).split()
    for _ in range(2):
        cli.main(words)
    Path(result).write_text("Mine, and not by mattekd.")
    with pytest.raises(SystemExit, match=f"{result} is not an earlier result"):
        cli.main(words)
    assert Path(result).read_text() == "Mine, and not by mattekd."


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm"])
def test_a_result_is_known_however_long_it_is(keyer, suffix):
    source = write_video(Path("long.mp4"), counting_frames(20), sound="pcm_s16le", rate=2)
    (result,) = matte_video(keyer, source, output_composition=f"out.{suffix}")
    assert result.stat().st_size > 20_000
    assert is_ours(result)
    assert not is_ours(source)


def test_a_shorter_clip_leaves_no_frame_of_a_longer_one(keyer):
    matte_video(keyer, write_video(Path("long.mp4"), counting_frames(4)), output_alpha="out")
    shutil.copy("out/0003.png", "out/fixed.png")
    with pytest.raises(MattekdError, match=r"0003\.png is an input \(--keyframe\)"):
        matte_video(keyer, "talk.mp4", output_alpha="out", keyframes={1: "out/0003.png"})
    matte_video(keyer, "talk.mp4", output_alpha="out")
    assert names_in("out") == ["0000.png", "0001.png", "fixed.png"]


def test_a_clip_is_not_mixed_with_other_frames(keyer):
    Path("frames").mkdir()
    for name in ("take_1.png", "take_2.png"):
        shutil.copy("me.jpg", f"frames/{name}")
    matte_video(keyer, "frames", output_alpha="out", input_type="frames")
    with pytest.raises(MattekdError, match=r"take_1\.png is a result of other footage"):
        matte_video(keyer, "talk.mp4", output_alpha="out")
    shutil.copy("me.jpg", "out/take_3.png")
    with pytest.raises(MattekdError, match=r"take_3\.png is not an earlier result"):
        matte_video(keyer, "frames", output_alpha="out", input_type="frames")
    assert names_in("out") == ["take_1.png", "take_2.png", "take_3.png"]


@pytest.mark.parametrize("name", ["data", "teacher", "footage"])
def test_the_demo_takes_no_folder_of_the_users_for_its_own(name):
    Path(name).mkdir()
    with pytest.raises(SystemExit, match=f"{name} is not an earlier result"):
        cli.main(["demo", "--output=."])
    assert not Path("demo.txt").exists()


def test_a_clip_and_photographs_from_one_folder_can_be_matted_again(keyer):
    for number, pixels in enumerate(counting_frames(8)):
        Image.fromarray(pixels).save(f"photos/{number}.png")
    shutil.copy("me.jpg", "photos/cover1.jpg")
    for _ in range(2):
        matte_video(keyer, "photos", output_alpha="out")
        assert len(list(Path("out").rglob("*.png"))) == 11


def test_check_data_leaves_no_list_of_problems_that_are_gone(data):
    Path("check-data.txt").write_text("Problems found by mattekd check-data:\nOne.\n")
    cli.main(["check-data", f"--prefix={data}", "--passes=matting", "--sample=1"])
    assert not Path("check-data.txt").exists()
