import json
import logging
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.dataset.augment import photometric
from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request, seeded
from mattekd.dataset.sources.annotations import Coco, VideoInstances
from mattekd.media import index
from mattekd.media.images import image_size, read_image
from mattekd.training.passes import open_sets

CLIPS = "VideoMatte240K_JPEG_SD/train"


def sets_in(prefix, **settings):
    tiny = {"resolution_lr": 64, "seq_length_lr": 4, "resolution_hr": 256, "seq_length_hr": 2}
    return open_sets(Settings(prefix=str(prefix), **tiny | settings))


def remove(root, *names):
    for name in names:
        shutil.rmtree(root / name)


@pytest.fixture
def notices(caplog):
    logger = logging.getLogger("mattekd.training.passes.sets")
    logger.addHandler(caplog.handler)
    yield lambda: list(dict.fromkeys(caplog.messages))
    logger.removeHandler(caplog.handler)


def test_lengths_and_shapes(data):
    sets = sets_in(data, train_hr=True)
    lengths = {"lr": 8, "hr": 12, "valid": 3, "seg_video": 12, "seg_image": 8}
    assert {name: len(samples) for name, samples in sets.items()} == lengths
    assert len(sets_in(data, dataset="imagematte")["lr"]) == 4 + 4
    assert sets["valid"].size == 256
    for name, frames in {"lr": 4, "hr": 2, "valid": 2, "seg_video": 4, "seg_image": 1}.items():
        for key, clip in sets[name].load(lengths[name] - 1, seeded(0), Crop(32, 48)).items():
            assert clip.shape == (frames, 32, 48, 1 if key in ("pha", "seg") else 3)
            assert clip.dtype == np.uint8


@pytest.mark.parametrize("name", ["seg_video", "seg_image"])
def test_masks_stay_on_their_figures(data, name):
    samples, agreement = sets_in(data)[name], []
    for seed in range(24):
        sample = samples.load(seed % len(samples), seeded(seed), Crop(48, 64))
        assert np.unique(sample["seg"]).tolist() == [0, 255]
        warm = sample["img"][..., 0] > sample["img"][..., 2].astype(int) + 30
        inside = sample["seg"][..., 0] > 0
        agreement.append((warm & inside).sum() / (warm | inside).sum())
    assert np.median(agreement) > 0.8


@pytest.mark.parametrize("dataset", ["videomatte", "imagematte"])
def test_a_foreground_and_its_alpha_move_together(own_data, dataset):
    for folder in (CLIPS, "ImageMatte/train"):
        remove(own_data, f"{folder}/fgr")
        shutil.copytree(own_data / folder / "pha", own_data / folder / "fgr")
    samples = sets_in(own_data, dataset=dataset)["lr"]
    loaded = [samples.load(seed % len(samples), seeded(seed), Crop(48, 32)) for seed in range(40)]
    errors = [np.abs(s["fgr"] - s["pha"].astype(int)).mean() for s in loaded]
    assert np.median(errors) == 0  # Colour and noise touch the foreground alone.
    assert max(errors) < 25


@pytest.mark.parametrize(
    ("dataset", "chances"),
    [
        ("videomatte", (0.1, 0.6, 0.04, 0.1, 0.02, 0.03)),
        ("imagematte", (0.05, 0.6, 0.06, 0.05, 0.02, 0.03)),
    ],
)
def test_how_often_each_step_is_taken(data, monkeypatch, dataset, chances):
    names, calls = (
        ("add_noise", "move_colour", "to_grey", "sharpen", "move_blur", "pause"),
        Counter(),
    )
    for name in names:
        monkeypatch.setattr(photometric, name, lambda *_, name=name: calls.update([name]))
    samples, rng, clip = sets_in(data, dataset=dataset)["lr"], seeded(0), np.zeros((1, 1, 1, 1))
    augmenter = samples._still if dataset == "imagematte" else samples._moving
    for _ in range(40_000):
        augmenter.change_pixels(rng, clip, clip, clip)
    assert [calls[name] / 40_000 for name in names] == pytest.approx(chances, rel=0.12)


def test_validation_takes_frames_in_order_and_keeps_their_colours(own_data):
    for number, frame in enumerate(sorted(own_data.glob("VideoMatte*/valid/fgr/*/*"))):
        Image.new("RGB", (64, 64), (40 * number,) * 3).save(frame)
    samples = sets_in(own_data)["valid"]
    for seed in range(10):
        centre = samples.load(1, seeded(seed), Crop(64, 64))["fgr"][:, 32, 32, 0]
        assert centre.tolist() == [160, 200, 0, 40]


def test_batches_do_not_depend_on_the_workers(data):
    sets = sets_in(data)
    requests = [Request(name, 7, (Draw(1, 0), Draw(2, 0)), Crop(32, 48)) for name in sets]
    pool = Loader(sets, 2)
    next(pool.load(reversed(requests)))  # An abandoned series must not leak into the next.
    batches = list(pool.load(requests))
    pool.close()
    torch.testing.assert_close(batches, list(Loader(sets, 0).load(requests)), rtol=0, atol=0)
    assert not torch.equal(*batches[0]["fgr"])


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_file_is_named(own_data, workers):
    sets = sets_in(own_data)
    spoilt = own_data / "SuperviselyPersonDataset/img/0000.jpg"
    spoilt.write_bytes(spoilt.read_bytes()[:900])
    loader = Loader(sets, workers)
    with pytest.raises(MattekdError, match=rf"^Cannot read {spoilt}: .*truncated"):
        next(loader.load([Request("seg_image", 0, (Draw(0, 4),), Crop(32, 32))]))
    loader.close()


def test_coco_masks_cover_persons_backpacks_and_ties(tmp_path):
    ids = [5, 256 * 3 + 1, 256**2 * 2, 9]
    colours = [[[i % 256, i // 256 % 256, i // 256**2] for i in ids]]
    Image.fromarray(np.array(colours, np.uint8)).save(tmp_path / "a.png")
    segments = [{"id": i, "category_id": c} for i, c in zip(ids, (1, 27, 32, 3), strict=True)]
    names = {1: "person", 27: "backpack", 32: "tie", 3: "car"}
    content = {
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": [
            {"file_name": "nobody.png", "segments_info": segments[1:]},
            {"file_name": "a.png", "segments_info": segments},
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    coco = Coco(tmp_path, tmp_path, tmp_path / "coco.json", ["person"])
    assert len(coco.images) == 1
    assert coco.images.frames(0, [0]) == [tmp_path / "a.jpg"]
    assert coco.mask(0, (4, 1)).tolist() == [[255, 255, 255, 0]]


def test_youtube_vis_masks_are_the_union_of_persons(tmp_path):
    def track(video, category, *counts):
        masks = [c and {"size": [2, 3], "counts": c} for c in counts]
        return {"video_id": video, "category_id": category, "segmentations": masks}

    content = {
        "categories": [{"id": 1, "name": "person"}, {"id": 26, "name": "dog"}],
        "videos": [{"id": i, "file_names": ["0.jpg", "1.jpg", "2.jpg"]} for i in (1, 2)],
        "annotations": [
            track(2, 1, [1, 2, 3], None, [1, 2]),
            track(2, 1, "51", None, None),
            track(2, 26, [0, 6], [0, 6], None),
            track(1, 26, [0, 6], None, None),
        ],
    }
    (tmp_path / "vis.json").write_text(json.dumps(content))
    instances = VideoInstances(tmp_path, tmp_path / "vis.json", ["person"])
    assert len(instances.videos) == 1
    assert (instances.mask(0, 0, (3, 2)) // 255).tolist() == [[0, 1, 0], [1, 0, 1]]
    assert not instances.mask(0, 1, (3, 2)).any()
    with pytest.raises(MattekdError, match=r"bad mask for .*2\.jpg"):
        instances.mask(0, 2, (3, 2))


def test_frames_pair_by_name_in_natural_order(tmp_path):
    for name in ("fgr/a/10.JPG", "fgr/a/9.jpg", "fgr/a/._9.jpg", "pha/a/9.png", "pha/a/10.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "pha/a/Thumbs.db").touch()
    fgr, pha = index.paired(tmp_path / "fgr", tmp_path / "pha", stills=False)
    assert [path.name for path in fgr.frames(0, range(3))] == ["9.jpg", "10.JPG", "9.jpg"]
    assert [path.name for path in pha.frames(0, range(2))] == ["9.png", "10.png"]
    (tmp_path / "pha/a/9.png").unlink()
    with pytest.raises(MattekdError, match="pha/a has no partner for 9 of"):
        index.paired(tmp_path / "fgr", tmp_path / "pha", stills=False)


def test_images_are_read_upright_in_8_bits_and_no_larger_than_needed(tmp_path):
    Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png", "matte", (3, 1)).flatten().tolist() == [0, 128, 255]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "phone.jpg", exif=exif)
    assert image_size(tmp_path / "phone.jpg") == (32, 64)
    assert read_image(tmp_path / "phone.jpg", "RGB", (32, 64), scale=0.2).shape == (16, 8, 3)
    with pytest.raises(MattekdError, match=r"is 32×64, but .* are 8×8"):
        read_image(tmp_path / "phone.jpg", "RGB", (8, 8))


def test_foregrounds_and_one_kind_of_background_are_enough(own_data, notices):
    remove(own_data, "BackgroundVideos", "coco", "SuperviselyPersonDataset", "YouTubeVIS")
    assert sets_in(own_data, train_hr=True).keys() == {"lr", "hr", "valid"}
    backgrounds, few, hd, segmentation = notices()
    assert "only 4 backgrounds" in few
    assert "VideoMatte240K_JPEG_HD is missing" in hd
    assert "never see a moving scene" in backgrounds
    assert "from 61 to 38" in segmentation
    remove(own_data, "Backgrounds")
    with pytest.raises(MattekdError, match="needs one kind of background"):
        sets_in(own_data)


def test_the_hd_folder_serves_the_hr_pass(own_data, notices):
    shutil.copytree(own_data / "VideoMatte240K_JPEG_SD", own_data / "VideoMatte240K_JPEG_HD")
    sets = sets_in(own_data, train_hr=True)
    assert ["_HD" in sets[name].describe(0) for name in ("lr", "hr", "valid")] == [
        False,
        True,
        True,
    ]
    assert not [notice for notice in notices() if "backgrounds" not in notice]


def test_paths_can_be_set_one_by_one(data):
    paths = {"imagematte_dir": data / "ImageMatte", "background_images_dir": data / "Backgrounds"}
    paths = {name: str(path) for name, path in paths.items()}
    assert len(open_sets(Settings(dataset="imagematte", **paths))["lr"]) == 4
    with pytest.raises(MattekdError, match="--supervisely-dir: nowhere does not exist"):
        sets_in(data, supervisely_dir="nowhere")
    with pytest.raises(MattekdError, match="Set --coco-annotations"):
        open_sets(Settings(dataset="imagematte", coco_images_dir=str(data), **paths))
