"""What is trained on is never validated on, and a validation sample counts once."""

import shutil

import pytest
from PIL import Image

from mattekd.config.settings import Settings
from mattekd.dataset.loader import to_device
from mattekd.dataset.sampling import Crop, Draw, Request, seeded
from mattekd.dataset.sets.labelled import LabelledFootage
from mattekd.dataset.sources.labels import Labelled
from mattekd.dataset.sources.pieces import choose_pieces
from mattekd.dataset.sources.split import Split
from mattekd.dataset.sources.synthetic import example_clip, generate
from mattekd.training.passes import open_sets, validation_pass
from mattekd.training.passes.sets import split_of
from mattekd.training.validation import validate
from tests.support.keyer import write_footage


def opened(split, **settings):
    return open_sets(Settings(resolution_lr=64, seq_length_lr=2, **settings), split=split)


def test_footage_that_was_trained_on_without_labels_is_not_held_out_with_them(tmp_path):
    footage, labels = write_footage(tmp_path / "footage"), tmp_path / "labels"
    assert opened(Split(), unlabeled=footage, labels=labels)["unlabeled"].held
    split = Split()
    assert not opened(split, unlabeled=footage)["unlabeled"].held
    released = {"settings": {"unlabeled": str(footage), "labels": None}}
    for state in ({"held_out": split.record}, released):
        assert not opened(split_of(state), unlabeled=footage, labels=labels)["unlabeled"].held


def test_footage_that_was_held_out_with_labels_stays_so_without(tmp_path):
    footage, split = write_footage(tmp_path / "footage"), Split()
    held = opened(split, unlabeled=footage, labels=tmp_path / "labels")["unlabeled"].held
    assert opened(split, unlabeled=footage)["unlabeled"].held == held != []


@pytest.mark.parametrize("passes", ["matting", "segmentation"])
def test_labelled_data_that_was_trained_on_is_not_held_out_later(tmp_path, passes):
    generate(tmp_path, size=32, clips=6, frames=2)
    opened(split := Split(), prefix=tmp_path)
    shutil.rmtree(tmp_path / "VideoMatte240K_JPEG_SD/valid")
    assert "valid" in opened(Split(), prefix=tmp_path, passes=passes)
    assert "valid" not in opened(split, prefix=tmp_path, passes=passes)


def test_backgrounds_that_are_held_out_as_footage_are_not_pasted_on(tmp_path):
    footage = write_footage(tmp_path / "footage")
    scenes = shutil.copytree(footage, tmp_path / "scenes")
    folders = {"background_images_dir": scenes, "background_videos_dir": footage}
    samples = opened(Split(), unlabeled=footage, labels=tmp_path / "l", **folders)["unlabeled"]
    held = {samples.footage.file(each.clip).name for each in samples.held}
    assert {name[-3:] for name in held} == {"jpg", "mp4"}
    for kind in samples.backgrounds:
        names = {kind.file(clip).name for clip in range(len(kind))}
        assert names == {path.name for path in footage.iterdir()} - held
    assert len(samples.backgrounds) == 2


def test_scenes_from_the_footage_itself_are_never_held_out_frames(tmp_path):
    footage = write_footage(tmp_path / "footage", videos_count=1, frames=40)
    samples = opened(Split(), unlabeled=footage, labels=tmp_path / "labels")["unlabeled"]
    picture, reads = example_clip((64, 64), 1)[0], []

    class Store:
        def read(self, piece, places):
            reads.append(piece)
            return dict.fromkeys(places, Labelled(picture, picture, picture[..., :1] | 255))

    train, _ = choose_pieces(samples.footage, samples.held, 1000)
    labelled = LabelledFootage(Store(), train, (), 64, 2)
    for number in range(60):
        labelled.load(number % len(labelled), seeded(number), Crop(32, 32))
    read, held = (
        {(each.clip, number) for each in pieces for number in each.numbers}
        for pieces in (reads, samples.held)
    )
    assert len(reads) > 60
    assert held
    assert not read & held


@pytest.mark.tiny
def test_an_unreadable_validation_sample_makes_no_other_count_twice(make_job, own_data):
    job = make_job(prefix=own_data, passes="matting", disable_validation=False, num_workers=0)
    samples, current = job.plan.sets["valid"], validation_pass(job.settings, job.plan.sets)
    errors = []
    for index in range(1, len(samples)):
        crop = Crop(samples.size, samples.size)
        (loaded,) = job.loader.load([Request("valid", 0, (Draw(0, index),), crop)])
        batch = to_device(loaded, job.cluster.device)
        prediction = job.learner.predict(current.source(batch), current.call)
        errors.append(float(current.measure(prediction, batch)["pha_mad"]))
    Image.new("L", (8, 8)).save(samples.describe(0))
    scores = validate(job, lambda: False).scores
    assert len(set(errors)) == 2
    assert scores["valid_pha_mad"] == pytest.approx(sum(errors) / 2)
