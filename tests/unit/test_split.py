"""What is held out of labelled sets, and how a set is known again."""

import json
import resource
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mattekd.config.settings import Settings
from mattekd.dataset.loader import Loader
from mattekd.dataset.sampling import Crop, Draw, Request, seeded
from mattekd.dataset.sources.foregrounds import find_splits
from mattekd.dataset.sources.identity import clip_id, file_id
from mattekd.dataset.sources.split import Split
from mattekd.media.index import Clips
from mattekd.storage.checkpoint import Checkpoint, write_checkpoint
from mattekd.training.passes import open_sets
from mattekd.training.passes.sets import paths_of, split_behind, split_of


def person(path, number, side=8):
    """Write a picture with an alpha channel, whose first pixel is its number."""
    pixels = seeded(number).integers(0, 256, (side, side, 4), np.uint8)
    pixels[0, 0] = number
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def numbers(people):
    clips = people.clips if people else ()
    return [Image.open(people.colour.file(clip)).getpixel((0, 0))[0] for clip in clips]


@pytest.mark.parametrize("seed", range(10))
def test_what_is_held_out_stays_so_as_files_come_go_and_are_copied(tmp_path, seed):
    rng, split, present = seeded(seed), Split(), set(range(30))
    for number in present:
        person(tmp_path / f"{number}.png", number)
    held = set(numbers(find_splits(tmp_path, True, split)[1]))
    assert 1 <= len(held) <= 6
    for turn in range(6):
        gone, copied, renamed = rng.choice(sorted(tmp_path.iterdir()), 3, replace=False)
        gone.unlink()
        shutil.copy(copied, tmp_path / f"copy {turn}.png")
        renamed.rename(tmp_path / f"00{turn}.png")
        person(tmp_path / f"{turn} new.png", 30 + 6 * seed + turn)
        person(tmp_path / f"again {turn}.png", min(held))
        split = split_of(json.loads(json.dumps({"held_out": split.record})))
        train, valid = map(numbers, find_splits(tmp_path, True, split))
        present = {Image.open(path).getpixel((0, 0))[0] for path in tmp_path.iterdir()}
        assert sorted(valid) == sorted(held & present)
        assert set(train) == present - held


def test_a_long_clip_is_trained_on_and_a_copy_in_another_format_is_not(tmp_path):
    for clip, length in enumerate((2, 2, 2, 2, 9)):
        for frame in range(length):
            person(tmp_path / f"clips/{clip}/{frame}.png", clip + 10 * frame)
    for number in range(6):
        for name in (f"{number}.png", f"copy {number}.tif"):
            person(tmp_path / "stills" / name, number)
    clips = find_splits(tmp_path / "clips", False, Split())[0].colour
    for first in range(5):
        ids = [f"{(clip - first) % 5}0" for clip in range(5)]
        assert 4 in Split().divide("foregrounds", clips, True, ids.__getitem__)[0]
    train, valid = map(numbers, find_splits(tmp_path / "stills", True, Split()))
    assert set(train) == set(range(6)) - set(valid) != set(range(6))


def test_a_checkpoint_with_no_record_keeps_every_tenth(tmp_path):
    for number in range(22):
        person(tmp_path / f"{number}.png", number)
    split = split_of({})
    assert numbers(find_splits(tmp_path, True, split)[1]) == [4, 14]
    person(tmp_path / "00.png", 99)
    assert numbers(find_splits(tmp_path, True, Split(split.record))[1]) == [4, 14]


def test_a_later_stage_finds_the_record_beside_its_weights(tmp_path):
    record = {"masks": {"ab": [["valid", 0, 1]]}}
    folder = write_checkpoint(tmp_path, 3, Checkpoint({}, {}, {}, {"held_out": record}))
    for start in (tmp_path, folder, tmp_path / "epoch-0.pth"):
        assert split_behind(start) == Split(record)
    assert split_behind(tmp_path / "elsewhere/a.pth") == split_behind(None) == Split()


def test_the_test_set_is_left_for_testing(tmp_path):
    for number in range(12):
        person(tmp_path / ("train" if number < 9 else "test") / f"fgr/{number}.png", number)
    for part in ("train", "test"):
        shutil.copytree(tmp_path / part / "fgr", tmp_path / part / "pha")
    train, valid = map(numbers, find_splits(tmp_path, True, Split()))
    assert (len(valid), sorted(train + valid)) == (1, list(range(9)))
    train, valid = map(numbers, find_splits(tmp_path, True, split_of({})))
    assert (train, valid) == (list(range(9)), [9, 10, 11])


def test_large_clips_are_held_out_with_their_small_namesakes(data, tmp_path):
    for number in range(20):
        for name, side in (("sd", 8), ("hd", 16)):
            for frame in range(2):
                person(tmp_path / name / f"{number}/{frame}.png", number, side)
    folders = {"videomatte_dir": tmp_path / "sd", "videomatte_hd_dir": tmp_path / "hd"}
    sets = open_sets(Settings(prefix=data, passes="matting", train_hr=True, **folders))
    low, high, valid = (numbers(sets[name].people) for name in ("lr", "hr", "valid"))
    assert low == high
    assert sorted(low + valid) == list(range(20))


def test_a_fingerprint_follows_the_content_and_not_the_place(data, own_data):
    def changed():
        ours, theirs = (open_sets(Settings(prefix=each)) for each in (data, own_data))
        return {name for name in ours if ours[name].fingerprint() != theirs[name].fingerprint()}

    assert not changed()
    mask = next(own_data.glob("Supervisely*/seg/*"))
    Image.open(mask).rotate(90).save(mask)
    assert changed() == {"seg_image"}
    shutil.copy(own_data / "Backgrounds/train/0001.jpg", own_data / "Backgrounds/train/new.jpg")
    assert changed() == {"seg_image", "lr"}
    for layer in ("fgr", "pha"):
        max(own_data.glob(f"VideoMatte*SD/valid/{layer}/*/*")).unlink()
    assert changed() == {"seg_image", "lr", "valid"}


@pytest.mark.parametrize("suffix", ["bmp", "tif", "png"])
def test_one_pixel_tells_two_uncompressed_pictures_apart(tmp_path, suffix):
    pixels = np.zeros((400, 400, 3), np.uint8)
    for name in "ab":
        pixels[123, 45] += 1
        Image.fromarray(pixels).save(tmp_path / f"{name}.{suffix}", compress_level=0)
    assert len(set(map(file_id, tmp_path.iterdir()))) == 2


def test_the_ids_that_checkpoints_store_stay_as_they_are(tmp_path):
    for name, size in (("a.jpg", 100), ("b.jpg", 10**5)):
        (tmp_path / name).write_bytes(bytes(n % 251 for n in range(size)))
    assert [clip_id(Clips(tmp_path, [[name]]), 0) for name in ("a.jpg", "b.jpg")] == [
        "69e3511a8850f2bb978027c10faace4b",
        "589ec8f994c8cf5a6baf3677b0866c86",
    ]


def test_a_run_on_footage_reads_the_data_folder_only_if_asked(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(data)
    assert not paths_of(Settings(unlabeled=tmp_path))
    assert not paths_of(Settings(unlabeled=tmp_path, passes="unlabeled"))
    for asked in ({"prefix": "data"}, {"passes": "matting,unlabeled"}):
        assert paths_of(Settings(unlabeled=tmp_path, **asked)) == paths_of(Settings()) != {}


def test_robust_video_mattings_segmentation_layouts_are_read(data, own_data):
    people, coco = own_data / "SuperviselyPersonDataset", own_data / "coco"
    for ours, theirs in (("img", "src"), ("seg", "msk")):
        for part in ("train", "valid"):
            shutil.copytree(people / ours, people / part / theirs)
        shutil.rmtree(people / ours)
    (coco / "annotations/panoptic_train2017").rename(coco / "panoptic_train2017")
    usual, moved = (open_sets(Settings(prefix=each))["seg_image"] for each in (data, own_data))
    assert usual.fingerprint() == moved.fingerprint()
    assert moved.load(0, seeded(0), Crop(32, 32))["seg"].any()


def test_batches_arrive_though_shared_memory_is_too_small(data):
    sets = open_sets(Settings(prefix=data, passes="matting", resolution_lr=64, seq_length_lr=2))
    requests = [Request("lr", 0, (Draw(0, n),), Crop(64, 64)) for n in range(3)]
    expected, loader = list(Loader(sets, 0).load(requests)), Loader(sets, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # The worker inherits it.
    try:
        loaded = list(loader.load(requests))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        loader.close()
    assert not loaded[0]["fgr"].is_shared()
    torch.testing.assert_close(loaded, expected)
