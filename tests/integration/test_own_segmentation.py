"""Segmentation labels as they come: COCO and YouTube-VIS annotations, and numbered masks."""

import json
import shutil
import unicodedata
from functools import partial

import numpy as np
import pytest
import torch
from pycocotools import mask as rle

from mattekd import MattekdError
from mattekd.dataset.sampling import seeded
from mattekd.dataset.sets.segmentation import MaskFolder
from mattekd.dataset.sources.annotations import Coco, VideoInstances, _runs
from mattekd.model import Prediction
from tests.support.jobs import changed, iterate
from tests.support.pictures import ALPHA, COLOUR, save
from tests.support.processes import metrics, train


def test_a_rare_class_is_not_taken_for_empty_labels(make_job, tmp_path):
    masks = np.zeros((40, 32, 48), np.uint8)
    masks[1, 8:] = 15
    save(tmp_path / "own/img/{}.png", [COLOUR[0]] * 40)
    save(tmp_path / "own/seg/{}.png", masks)
    job = make_job(passes="segmentation", segmentation_dir=tmp_path / "own", prefix=None)
    assert len(job.plan.sets["seg_image"]) == 40  # Of 40 copies, none can be held out.


@pytest.mark.parametrize("seed", range(10))
def test_compressed_run_lengths_read_as_pycocotools_wrote_them(seed):
    mask = np.repeat(seeded(seed).random((9, 7)) < 0.4, seed * 9 + 1, axis=0).astype(np.uint8)
    runs = _runs(rle.encode(np.asfortranarray(mask))["counts"].decode())
    assert (np.repeat(np.arange(len(runs)) % 2, runs) == mask.T.ravel()).all()


@pytest.fixture
def instances(tmp_path):
    shapes = [
        [[0, 0, 2, 0, 2, 4, 0, 4]],
        {"size": [4, 4], "counts": "<22"},
        [[2, 0, 3, 0, 3, 4, 2, 4]],
    ]
    content = {
        "images": [{"id": 7, "file_name": "day 1\\a.png"}, {"id": 8, "file_name": "b.png"}],
        "categories": [{"id": 5, "name": "Person"}, {"id": 1, "name": "cat"}],
        "annotations": [
            {"image_id": 7, "category_id": category, "segmentation": shape}
            for category, shape in zip((5, 5, 1), shapes, strict=True)
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content), "utf-16")
    save(tmp_path / "day 1/a.png", COLOUR[:1, :4, :4])
    return tmp_path, tmp_path, tmp_path / "coco.json"


def test_coco_instances_by_category_name(instances, make_job):
    people = Coco(*instances, ["person"])
    assert people.images.file(0) == instances[0] / "day 1/a.png"
    assert (people.mask(0, (4, 4)) // 255).tolist() == [[1, 1, 0, 1]] * 2 + [[1, 1, 0, 0]] * 2
    assert (Coco(*instances, ["cat"]).mask(0, (4, 4)) // 255).tolist() == [[0, 0, 1, 0]] * 4
    with pytest.raises(MattekdError, match=r"no category 'cats'\. Did you mean 'cat'"):
        Coco(*instances, ["cats"])
    paths = {"coco_images_dir": instances[0], "coco_annotations": instances[2], "prefix": None}
    job = make_job(passes="segmentation", segmentation_categories="cat, person", **paths)
    assert iterate(job, 1)[0].scalars["seg_image_loss"] > 0


def test_outlines_do_not_go_on_a_picture_of_another_size(instances):
    root, _, path = instances
    content, stated = json.loads(path.read_bytes()), {"width": 8, "height": "4"}
    content["images"][0] |= stated
    content["videos"] = [{"id": 1, "file_names": ["day 1/a.png"], **stated}]
    cat = content["annotations"][2]
    cat |= {"video_id": 1, "segmentations": [cat["segmentation"]]}
    path.write_text(json.dumps(content))
    for mask in (
        Coco(*instances, ["cat"]).mask,
        partial(VideoInstances(root, path, ["cat"]).mask, 0),
    ):
        assert (mask(0, (8, 4)) // 255).tolist() == [[0, 0, 1, 0, 0, 0, 0, 0]] * 4
        with pytest.raises(MattekdError, match="it is for 8×4, and the picture is 4×4"):
            mask(0, (4, 4))
    path.write_text(json.dumps(content | {"videos": []}))
    with pytest.raises(MattekdError, match="video 1 is annotated, but is not among"):
        VideoInstances(root, path, ["cat"])


def test_annotations_as_they_are_typed(instances):
    root, _, path = instances
    text = path.read_text("utf-16")
    (root / "day 1").rename(root / "été")
    path.write_text(text.replace("day 1", unicodedata.normalize("NFD", "été")), "utf-8")
    assert Coco(*instances, ["person"]).images.file(0).exists()
    path.write_text(text.replace('"cat"', "null"))
    with pytest.raises(MattekdError, match="a category's name is null, not text"):
        Coco(*instances, ["person"])
    path.write_text(f"// People\n{text}")
    with pytest.raises(MattekdError, match="not valid JSON: it has '// People' at line 1"):
        Coco(*instances, ["person"])


@pytest.mark.parametrize(
    ("labels", "ignored", "expected"),
    [
        ((), 255, [0, 255, 255, 128]),
        ((15,), None, [0, 0, 255, 0]),
        ((15, 3), 0, [128, 255, 255, 0]),
    ],
)
def test_numbered_masks(tmp_path, labels, ignored, expected):
    save(tmp_path / "images/a.jpg", COLOUR[:1, :2, :4])
    save(tmp_path / "masks/a.png", np.uint8([[[0, 3, 15, 255]] * 2]))
    assert MaskFolder(tmp_path, labels, ignored).mask(0, (4, 2))[0].ravel().tolist() == expected


def test_ignored_pixels_teach_nothing(make_job, tmp_path):
    save(tmp_path / "own/img/{}.png", COLOUR)
    save(tmp_path / "own/seg/{}.png", np.where(ALPHA > 0, 1, 9).astype(np.uint8))
    settings = {"segmentation_dir": tmp_path / "own", "ignore_label": 9, "prefix": None}
    job = make_job(passes="segmentation", auxiliary_weights="0.5,0,0.25", **settings)
    (current,), before = job.plan.slots[0], job.learner.engine.weights()
    (outcome,) = iterate(job, 1)
    assert {"seg_image_decode1", "seg_image_decode3"} < outcome.scalars.keys()
    assert {"auxiliary.decode1.weight", "auxiliary.decode3.bias"} < changed(
        before, job.learner.engine.weights()
    )

    logits = torch.tensor([2.0, -2, 2, -2, 2, 2]).view(1, 1, 1, 1, 6).requires_grad_()
    batch = {"seg": torch.tensor([255, 255, 0, 0, 128, 255]).view_as(logits) / 255}
    measured = current.measure(Prediction([], seg=logits), batch)
    measured["loss"].backward()
    assert (logits.grad.flatten() == 0).tolist() == [False] * 4 + [True, False]
    scores = current.scores({name: value.item() for name, value in measured.items()})
    assert (scores["seg_iou"], scores["seg_miou"]) == pytest.approx((50, (50 + 100 / 3) / 2))


@pytest.mark.tiny
def test_a_segmenter_trains_with_no_matting_data(flags, data, tmp_path):
    folder = tmp_path / "own"
    shutil.copytree(data / "SuperviselyPersonDataset", folder / "train")
    shutil.copytree(data / "SuperviselyPersonDataset", folder / "val")
    settings = {"segmentation_dir": folder, "prefix": None, "passes": "segmentation"}
    settings |= {"learning_rate_decoder": 5e-3, "bn_momentum": 0.3, "auxiliary_weights": "0.4"}
    train(
        flags(disable_validation=False, max_steps=30, validation_interval=15, **settings)
    ).succeed()
    assert max(row.get("valid_seg_iou", 0) for row in metrics(tmp_path / "run")) > 70
    assert (tmp_path / "run/ckpt/best-miou.pth").exists()
