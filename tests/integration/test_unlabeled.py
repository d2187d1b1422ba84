import numpy as np
import pytest
import torch

from mattekd import MattekdError
from mattekd.dataset.sets.unlabeled import UnlabeledSet
from mattekd.media.footage import Footage
from mattekd.media.frames import open_frames
from mattekd.media.video import VideoFrame
from mattekd.model.parts import Call
from mattekd.training.passes.unlabeled import PseudoLabelPass
from tests.support.jobs import changed, iterate
from tests.support.processes import metrics, train
from tests.support.videos import counting_frames, write_video


@pytest.mark.parametrize("name", ["a.mp4", "b:c.MKV", "c.ts", "d.mov"])
def test_any_frame_of_a_video_can_be_read(tmp_path, name):
    path = write_video(tmp_path / name, counting_frames(60))
    assert Footage(tmp_path).lengths.tolist() == [60]
    rng = np.random.default_rng(0)
    for numbers in ([0, 59], *rng.integers(60, size=(8, 4)).tolist()):
        source = open_frames([VideoFrame(path, n) for n in numbers], "RGB")
        greys = [source.decode(frame, 0.5)[-1, -1, 1] for frame in source.frames]
        assert [round(grey / 4) for grey in greys] == list(numbers)


def test_a_phones_video_is_turned_upright(tmp_path):
    path = write_video(tmp_path / "phone.mov", counting_frames(2), rotation=-90)
    source = open_frames([VideoFrame(path, 0)], "RGB")
    pixels = source.decode(source.frames[0], 1)
    assert (source.size, pixels.shape) == ((48, 64), (64, 48, 3))
    assert pixels[4, -4].min() > 240  # A quarter turn clockwise.


def test_footage_is_found_at_any_depth_and_never_jumps(footage):
    found = UnlabeledSet(Footage(footage), [], None, 64, 4)
    assert len(found) == 3 + 4
    assert [f.number for f in found.frames(2, np.arange(5))] == [8, 9, 9, 8, 7]
    assert found.frames(3, np.arange(2)) == [footage / "trip/day 1/0000.jpg"] * 2


@pytest.mark.tiny
def test_bad_footage_is_named(make_job, teacher, tmp_path):
    with pytest.raises(MattekdError, match=r"--unlabeled: .* holds no pictures or videos"):
        make_job(unlabeled=tmp_path, teacher_checkpoint=teacher)
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(MattekdError, match=r"--unlabeled: Cannot read .*broken\.mp4"):
        make_job(unlabeled=tmp_path, teacher_checkpoint=teacher)


@pytest.mark.parametrize("scenes_are_empty", [True, False])
def test_the_label_explains_the_pasted_picture(scenes_are_empty):
    def teacher(clips):  # Alpha is the red channel.
        return torch.cat([clips, clips[:, :, :1]], dim=2)

    img, scene = torch.rand(2, 2, 1, 3, 4, 4)
    batch = {"img": img, "scene": scene, "paste": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1)}
    result = PseudoLabelPass("unlabeled", 2, 1, Call.matting(1), scenes_are_empty).label(
        batch, teacher
    )

    assert torch.equal(result["img"][0], img[0])
    assert torch.equal(result["pha"][0], img[0, :, :1])
    front, behind = img[1, :, :1], 0 if scenes_are_empty else scene[1, :, :1]
    src, fgr, pha = (result[name][1] for name in ("img", "fgr", "pha"))
    torch.testing.assert_close(1 - pha, (1 - front) * (1 - behind))
    torch.testing.assert_close(src, front * img[1] + (1 - front) * scene[1])
    torch.testing.assert_close(src, pha * fgr + (1 - pha) * scene[1])


@pytest.mark.tiny
def test_footage_alone_is_enough(flags, footage, teacher, tmp_path):
    settings = {"unlabeled": footage, "teacher_checkpoint": teacher, "num_workers": 1}
    output = train(flags(prefix=None, epoch_end=1, disable_validation=False, **settings)).succeed()
    assert "data/" not in output
    assert "--prefix" not in output
    assert [row["train_unlabeled_total"] > 0 for row in metrics(tmp_path / "run")] == [True] * 9
    assert (tmp_path / "run/ckpt/epoch-0.pth").exists()


def test_a_foundation_teacher_alone_trains_just_the_backbone(make_job, footage, dinov2):
    settings = {"unlabeled": footage, "foundation_teacher": dinov2, "distill": True}
    job = make_job(model_variant="bimobilenet", prefix=None, **settings)
    before = job.learner.engine.weights()
    iterate(job, 1)
    moved = changed(before, job.learner.engine.weights())
    assert "network.backbone.feature.0.conv1.weight" in moved
    assert all(key.startswith(("network.backbone.", "distiller.")) for key in moved)
