"""Matting data as it comes: every form trains, and an untidy file gives what a clean one does."""

import math
import unicodedata

import numpy as np
import pytest
from PIL import Image

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request
from mattekd.dataset.sources import annotations
from mattekd.dataset.sources.annotations import Coco
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.media import images
from mattekd.training.passes import open_sets
from mattekd.training.validation import validate
from tests.support.jobs import iterate
from tests.support.pictures import ALPHA, COLOUR, FRAMES, RGBA, save
from tests.support.videos import write_video


def pair(root, fgr="fgr/a/{:04d}.png", pha="pha/a/{:04d}.png", **alpha_options):
    save(root / fgr, COLOUR)
    save(root / pha, ALPHA, **alpha_options)


def as_array(change):
    return lambda image: Image.fromarray(change(np.asarray(image)))


def with_litter(root):
    pair(root)
    for name in ("fgr/.DS_Store", "fgr/a/Thumbs.db", "pha/a/._0003.png", "pha/__MACOSX/a/x.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("litter")


def on_its_side(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(root / "fgr/a/{}.jpg", np.rot90(COLOUR, axes=(1, 2)), exif=exif, quality=100)
    save(root / "pha/a/{}.png", ALPHA)


def on_its_side_in(suffix):
    def write(root):
        exif = Image.Exif()
        exif[0x0112] = 6
        save(
            root / f"a/{{}}.{suffix}",
            np.rot90(RGBA, axes=(1, 2)),
            exif=exif,
            lossless=True,
            exact=True,
        )

    return write


def palette(colour):
    def convert(image):
        numbered = Image.fromarray(np.asarray(image) // 255)
        numbered.putpalette([0, 0, 0, *colour])
        return numbered

    return convert


def videos(root):
    write_video(root / "fgr/a.mp4", COLOUR)
    write_video(root / "pha/a.mov", ALPHA)


def video_and_frames(root):
    write_video(root / "fgr/a.mkv", COLOUR)
    save(root / "pha/a/{}.png", ALPHA)


FORMS = {
    "clean": pair,
    "litter": with_litter,
    "no padding": lambda root: pair(root, "fgr/a/{}.png", "pha/a/{}.png"),
    "padding on one side": lambda root: pair(root, "fgr/a/{}.png"),
    "mixed formats": lambda root: pair(root, "fgr/a/{:04d}.BMP", "pha/a/{:04d}.TIF"),
    "other folder names": lambda root: pair(root, "FG/a/{}.png", "Alpha/a/{}.png"),
    "name endings": lambda root: pair(root, "fgr/a/f{}.png", "pha/a/f{}_matte.png"),
    "spaces and accents": lambda root: pair(
        root, "fgr/été 1/{}.png", unicodedata.normalize("NFD", "pha/été 1/{}.png")
    ),
    "nested": lambda root: pair(root, "fgr/x/a/{}.png", "pha/x/a/{}.png"),
    "RGB matte": lambda root: pair(root, convert=lambda image: image.convert("RGB")),
    "opaque RGBA matte": lambda root: pair(root, convert=lambda image: image.convert("RGBA")),
    "matte in the alpha channel": lambda root: pair(
        root, convert=as_array(lambda a: np.dstack([0 * a + 255, a]))
    ),
    "one bit": lambda root: pair(root, convert=lambda image: image.convert("1")),
    "0 and 1": lambda root: pair(root, convert=as_array(lambda a: a // 255)),
    "16 bits": lambda root: pair(root, convert=as_array(lambda a: a.astype(np.uint16) * 257)),
    "8 bits in 16": lambda root: pair(root, convert=as_array(lambda a: a.astype(np.uint16))),
    "0 and 1 in 16": lambda root: pair(
        root, convert=as_array(lambda a: a.astype(np.uint16) // 255)
    ),
    "floats": lambda root: pair(
        root, pha="pha/a/{}.tif", convert=as_array(lambda a: a / np.float32(255))
    ),
    "grey palette": lambda root: pair(root, convert=palette((255, 255, 255))),
    "coloured palette": lambda root: pair(root, convert=palette((128, 0, 0))),
    "RGBA frames": lambda root: save(root / "a/{}.png", RGBA),
    **{f"EXIF in {suffix}": on_its_side_in(suffix) for suffix in ("png", "webp", "tif")},
}
LOSSY_FORMS = {
    "EXIF in JPEG": on_its_side,
    "0 and 1 in JPEG": lambda root: pair(
        root, pha="pha/a/{}.jpg", convert=as_array(lambda a: a // 255), quality=100
    ),
    "two videos": videos,
    "video and frames": video_and_frames,
    "VP8": lambda root: write_video(root / "a.webm", RGBA, "libvpx", "yuva420p"),
    "VP9": lambda root: write_video(root / "a.webm", RGBA, "libvpx-vp9", "yuva420p"),
    "ProRes": lambda root: write_video(root / "a.mov", RGBA, "prores_ks", "yuva444p10le"),
}


def read_all(root):
    people = find_foregrounds(root, stills=False)
    assert people.colour.lengths.tolist() == [FRAMES]
    layers = people.open(0, np.arange(FRAMES))
    return np.concatenate([[s.decode(f, 1) for f in s.frames] for s in layers], axis=3)


@pytest.mark.parametrize("form", FORMS | LOSSY_FORMS)
def test_each_form_gives_the_same_frames(tmp_path, form):
    (FORMS | LOSSY_FORMS)[form](tmp_path)
    error = abs(read_all(tmp_path) - RGBA.astype(int)).mean((0, 1, 2))
    assert error.max() <= (0 if form in FORMS else 2.5)


def spoil(path, content=None):
    return lambda root: (pair(root), Image.fromarray(content).save(root / path))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: save(root / "a/{}.png", COLOUR), r"a/0\.png: it has no alpha channel"),
        (lambda root: write_video(root / "a.mp4", COLOUR), r"a\.mp4: it has no alpha channel"),
        (lambda root: save(root / "pha/a/{}.png", ALPHA), "neither fgr/ nor img/"),
        (
            spoil("pha/a/0002.png", RGBA[0, ..., :3] * np.uint8([5, 0, 0])),
            "0002.png: a matte must be grey",
        ),
        (spoil("pha/a/0002.png", ALPHA[0, :8, :, 0]), "0002.png is 48×8, but"),
        (spoil("pha/a/0002.jpg", ALPHA[0, ..., 0]), "both a/0002.jpg and a/0002.png"),
        (spoil("pha/a/0011.png", ALPHA[0, ..., 0]), "fgr/a has no partner for 0011"),
        (lambda root: pair(root, pha="pha/b/{}.png"), "pha has no partner for a of"),
        (
            lambda root: (videos(root), write_video(root / "pha/a.mov", ALPHA[1:])),
            r"a\.mp4 has 11 frames, but .*a\.mov has 10",
        ),
        (lambda root: (videos(root), write_video(root / "fgr/a.mkv", COLOUR)), "two extensions"),
    ],
)
def test_what_cannot_be_read_rightly_is_named(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(MattekdError, match=message):
        read_all(tmp_path)


def test_huge_files_are_refused_unread(tmp_path):
    Image.new("1", (12_000, 11_000)).save(tmp_path / "huge.png")
    with pytest.raises(MattekdError, match="more than 120 million pixels"):
        images.read_image(tmp_path / "huge.png", "RGB")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(annotations.MOST_BYTES + 1)
    with pytest.raises(MattekdError, match="larger than 2 GiB"):
        Coco(tmp_path, tmp_path, tmp_path / "huge.json", ["person"])


def test_every_form_of_foreground_trains(make_job, tmp_path):
    folder = tmp_path / "people"
    LOSSY_FORMS["VP9"](folder)
    write_video(folder / "b.mov", RGBA, "prores_ks", "yuva444p10le")
    save(folder / "frames/{}.png", RGBA)
    save(folder / "still{}.png", RGBA[:2])
    write_video(tmp_path / "scenes/street.mp4", COLOUR)
    videos(tmp_path / "pairs")
    for people, samples in ((folder, 8), (tmp_path / "pairs", 2)):
        paths = {"videomatte_dir": people, "background_videos_dir": tmp_path / "scenes"}
        job = make_job(prefix=None, seq_length_lr=6, max_unreadable_share=0, **paths)
        # One still is held out, and the other looks like it.
        assert len(job.plan.sets["lr"]) == samples - 2 * (people == folder)
        job = make_job(prefix=None, batch_size_per_gpu=samples, **paths)
        assert all(math.isfinite(v) for v in iterate(job, 1)[0].scalars.values())


def test_pictures_with_no_clean_foreground_train_without_its_loss(make_job, tmp_path):
    pair(tmp_path / "own", "image/{}.jpg", "alpha/{}.png")
    settings = {"dataset": "imagematte", "imagematte_dir": tmp_path / "own", "prefix": None}
    job = make_job(model_variant="bimobilenet", disable_validation=False, **settings)
    (outcome,) = iterate(job, 1)
    assert outcome.scalars["train_lr_fgr_l1"] == 0 < outcome.scalars["train_lr_pha_l1"]
    moved = job.learner.engine.optimizer_state()["exp_avg/network.project_mat.conv.bias"]
    assert (moved != 0).tolist() == [False, False, False, True]
    assert "valid_fgr_mse" not in validate(job, lambda: False).scores


def test_unreadable_files_are_passed_over_up_to_a_share(own_data, caplog):
    sets = open_sets(Settings(prefix=str(own_data), dataset="imagematte", seq_length_lr=1))
    requests = [Request("lr", 0, (Draw(n, 0),), Crop(32, 32)) for n in range(20)]
    loader = Loader(sets, 0, most_unreadable=0.01)
    (own_data / "ImageMatte/train/fgr/0000.png").write_text("damaged")
    assert all(batch["pha"].any() for batch in loader.load(requests))
    assert caplog.text.count("Another sample takes its place") == 1
    for path in own_data.glob("Backgrounds/train/*"):
        path.write_text("damaged")
    with pytest.raises(MattekdError, match="past --max-unreadable-share"):
        list(loader.load(requests))


def test_a_run_refuses_empty_mattes_at_its_start(make_job, own_data):
    for path in own_data.glob("VideoMatte*/train/pha/*/*"):
        Image.new("L", (64, 64)).save(path)
    with pytest.raises(MattekdError, match="In the lr set, no label that was read goes above 0"):
        make_job(prefix=own_data)
