"""Published sets work in the folders in which they come, and nothing is left out in silence."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.dataset.sampling import seeded
from mattekd.dataset.sources.foregrounds import find_splits
from mattekd.dataset.sources.split import Split
from mattekd.media import index
from tests.support.pictures import pan, photographs, save
from tests.support.videos import write_video

ADOBE = "Adobe-licensed images"
# For each: its pairs of folders, then the pictures that train, validate and are scored.
SETS = {
    "P3M-10k": (
        [
            ("train/blurred_image", "train/mask"),
            ("validation/P3M-500-P/blurred_image", "validation/P3M-500-P/mask"),
            ("validation/P3M-500-NP/original_image", "validation/P3M-500-NP/mask"),
        ],
        (2, 4, 4),
    ),
    "AM-2k": ([(f"{s}/original", f"{s}/mask") for s in ("train", "validation")], (2, 2, 2)),
    "AIM-500": ([("original", "mask")], (2, 0, 2)),
    "DIS5K": ([("im", "gt")], (2, 0, 2)),
    "PPM-100": ([("image", "matte")], (2, 0, 2)),
    "Distinctions-646": ([(f"{s}/FG", f"{s}/GT") for s in ("Train", "Test")], (2, 2, 2)),
    "Composition-1k": (
        [
            (f"{part}/fg", f"{part}/alpha")
            for part in (f"Training_set/{ADOBE}", "Training_set/Other", f"Test_set/{ADOBE}")
        ],
        (4, 2, 2),
    ),
    "AISegment": ([("clip_img/18/clip_00000000", "matting/18/matting_00000000")], (2, 0, 2)),
    "YouTubeMatte": (
        [(f"512x288/{s}/0000/har", f"512x288/{s}/0000/pha") for s in ("motion", "static")],
        (4, 0, 4),
    ),
    "VideoMatte240K": ([(f"{s}/fgr/0000", f"{s}/pha/0000") for s in ("train", "test")], (2, 2, 2)),
}
VIDEO_SETS = ("YouTubeMatte", "VideoMatte240K")


def matte(width=48):
    pixels = np.zeros((32, width), np.uint8)
    pixels[8:, 10:30] = 255
    return pixels


def photo(width=48):
    return seeded(width).integers(0, 256, (32, width, 3), np.uint8)


def put(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def download(root, name):
    for pictures, mattes in SETS[name][0]:
        for number, width in enumerate((48, 48 if name in VIDEO_SETS else 40)):
            label = np.dstack([photo(width), matte(width)]) if name == "AISegment" else matte(width)
            put(root / pictures / f"{number}.jpg", photo(width))
            put(root / mattes / f"{number}.png", label)
            if pictures.startswith("validation"):
                put(root / mattes / f"../trimap/{number}.png", matte(width) // 2)
    return root


def clips(root, *names, layers=("pha", "com"), widths=(48, 48)):
    for name in names:
        for layer in layers:
            for number, width in enumerate(widths):
                put(
                    root / name / layer / f"{number}.png",
                    (matte if layer == "pha" else photo)(width),
                )
    return root


@pytest.fixture
def rows(tmp_path):
    """Return a function that runs `evaluate`, and gives its CSV's rows by clip."""

    def run(*words):
        cli.main(list(map(str, ["evaluate", *words, "--csv", tmp_path / "rows.csv"])))
        with (tmp_path / "rows.csv").open() as file:
            return {row["clip"]: row for row in csv.DictReader(file)}

    return run


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("stills", [False, True])
@pytest.mark.parametrize("name", SETS)
def test_a_download_gives_its_training_and_validation_pictures(tmp_path, name, stills, wrapped):
    download(tmp_path / name if wrapped else tmp_path, name)
    counts = [0, 0]
    for split, people in enumerate(filter(None, find_splits(tmp_path, stills, Split()))):
        assert people.colour.lengths.max() == (2 if name in VIDEO_SETS and not stills else 1)
        for clip in people.clips:
            _, alpha = people.open(clip, np.arange(people.colour.lengths[clip]))
            for frame in alpha.frames:
                assert (alpha.decode(frame, 1)[..., 0] == matte(alpha.size[0])).all()
                counts[split] += 1
    assert tuple(counts) == SETS[name][1][:2]


@pytest.mark.parametrize("name", SETS)
def test_a_download_is_scored(tmp_path, rows, teacher, name):
    root = download(tmp_path / name, name)
    own = rows("--pred-dir", root, "--true-dir", root, "--num-workers", 2)
    assert {row["pha_mad"] for row in own.values()} == {"0.0"}
    assert [row["frames"] for row in own.values()] == (
        ["2"] * (SETS[name][1][2] // 2) if name in VIDEO_SETS else ["1"] * SETS[name][1][2]
    )
    assert rows("--checkpoint", teacher, "--true-dir", root).keys() == own.keys()


def test_a_photograph_is_scored_without_the_one_before(tmp_path, rows, teacher):
    root = clips(tmp_path / "set", "a")
    flags = "--checkpoint", teacher, "--true-dir", root
    first, second = rows(*flags, "--input-type", "photos").values()
    assert first["pha_mad"] == second["pha_mad"] != rows(*flags)["a"]["pha_mad"]
    assert "pha_dtssd" not in first


def test_pictures_of_different_sizes_are_photographs(tmp_path, rows, teacher):
    root = clips(tmp_path / "set", "a", widths=(48, 40))
    assert list(rows("--checkpoint", teacher, "--true-dir", root)) == ["a/0", "a/1"]


def test_predictions_may_be_a_bare_folder_or_a_video(tmp_path, rows):
    root = download(tmp_path / "set", "PPM-100")
    put(tmp_path / "out/0.png", 0 * matte()), put(tmp_path / "out/1.png", matte(40))
    scores = rows("--pred-dir", tmp_path / "out", "--true-dir", root)
    assert [float(row["pha_mad"]) for row in scores.values()] == pytest.approx([312.5, 0])
    root = download(tmp_path / "video", "VideoMatte240K") / "test"
    write_video(tmp_path / "videos/0000.mp4", [matte()[..., None]] * 2)
    assert float(rows("--pred-dir", tmp_path / "videos", "--true-dir", root)["0000"]["pha_mad"]) < 4
    write_video(tmp_path / "videos/0000.mp4", [matte()[..., None]] * 3)
    with pytest.raises(SystemExit, match=r"has 2 frames, but .*0000\.mp4 has 3"):
        rows("--pred-dir", tmp_path / "videos", "--true-dir", root)


def test_all_is_scored_or_named(tmp_path, rows, capsys):
    root = clips(tmp_path / "set", "images/a", "images/linked", "images/bare", "train/c")
    clips(root, "images/a", layers=["fgr"])
    for name in ("linked", "bare"):
        shutil.rmtree(root / "images" / name / "pha")
    (root / "images/linked/pha").symlink_to("../a/pha")
    (root / "images/gone").symlink_to("nowhere")
    put(root / "loose/0.png", matte())
    assert list(rows("--pred-dir", root, "--true-dir", root)) == ["images/a", "images/linked"]
    output = capsys.readouterr().out
    for named in (": images/bare, loose.", ": train/c.", "nowhere: gone.", "for images/linked"):
        assert named in output


@pytest.mark.parametrize("faint", [["a/pha/1"], ["a/pha/0", "a/pha/1", "b/pha/0", "b/pha/1"]])
def test_a_folder_does_not_differ_from_itself(tmp_path, rows, faint):
    root = clips(tmp_path / "set", "a", "b")
    for name in faint:
        put(root / f"{name}.png", matte() // 255)
    assert {row["pha_mad"] for row in rows("--pred-dir", root, "--true-dir", root).values()} == {
        "0.0"
    }


def test_slips_get_one_line(tmp_path, rows, teacher):
    root = clips(tmp_path / "set", "a")
    model = "--checkpoint", teacher, "--true-dir", root
    assert rows(*model, "--downsample-ratio", 16 / 32)
    with pytest.raises(SystemExit, match="48×32 is too small"):
        rows(*model, "--downsample-ratio", 0.01)
    with pytest.raises(SystemExit, match="None of --metrics fgr_mad applies"):
        rows(*model, "--metrics", "fgr_mad")
    with pytest.raises(SystemExit, match=r"a/0: its matte in .*pred is 40×32, but"):
        rows("--pred-dir", clips(tmp_path / "pred", "a", widths=(40, 40)), "--true-dir", root)
    sources = f"--foregrounds={root}", f"--backgrounds={root}", f"--output={tmp_path}/new"
    with pytest.raises(SystemExit, match="at most 4096"):
        cli.main(["compose", *sources, "--size", "30000", "30000"])
    tmp_path.joinpath(*"d" * (index.MOST_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(MattekdError, match="more than 32 folders deep"):
        index.list_files(tmp_path)


def test_no_report_replaces_an_input_or_another_report(tmp_path, rows):
    root = clips(tmp_path / "set", "a")
    folders = "--pred-dir", root, "--true-dir", root
    with pytest.raises(SystemExit, match="is an input"):
        rows(*folders, "--worst", root / "a/com/0.png")
    with pytest.raises(SystemExit, match="is another output"):
        rows(*folders, "--json", tmp_path / "rows.csv")
    with pytest.raises(SystemExit, match=r"must end in \.png"):
        rows(*folders, "--worst", tmp_path / "worst.pdf")
    assert [path.name for path in tmp_path.iterdir()] == ["set"]
    assert rows(*folders, "--worst", root / "w.png") == rows(*folders, "--worst", root / "w.png")


@pytest.mark.parametrize("layers", [("fgr", "pha"), ("image", "mask"), ("fgr/a", "pha/a")])
def test_content_tells_stills_from_frames_in_any_layout(tmp_path, rows, layers):
    for name, pictures in (("stills", photographs(4)), ("frames", pan(0, 4))):
        root = tmp_path / name
        save(root / layers[0] / "{}.png", pictures)
        save(root / layers[1] / "{}.png", [picture[..., 0] for picture in pictures])
        lengths = [row["frames"] for row in rows("--pred-dir", root, "--true-dir", root).values()]
        assert lengths == (["1"] * 4 if name == "stills" else ["4"])


def test_a_broken_file_of_the_truth_is_left_out_but_a_broken_prediction_is_not(
    tmp_path, rows, capsys
):
    good, bad = (clips(tmp_path / name, "a", "b") for name in ("good", "bad"))
    (bad / "a/pha/1.png").write_bytes(b"")
    for root in (good, bad):
        write_video(root / "c/pha/0.mp4", [matte()[..., None]] * 2)
    (bad / "c/pha/0.mp4").write_bytes(b"")
    assert list(rows("--pred-dir", good, "--true-dir", bad)) == ["b"]
    output = capsys.readouterr().out
    assert "a/pha/1.png" in output
    assert "c/0 is left out" in output
    with pytest.raises(SystemExit, match=r"Cannot read .*bad/a/pha/1\.png"):
        rows("--pred-dir", bad, "--true-dir", good)
