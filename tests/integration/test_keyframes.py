import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import MattekdError, cli
from mattekd.config.settings import Settings
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.inference.keyframes import Corrector
from mattekd.media.readers import TimedFrame
from mattekd.model import load_network
from mattekd.model.keyframes.carrying import Appearance, carry, plain_change
from mattekd.model.keyframes.fusion import FusionNetwork, load_fusion
from mattekd.storage.weights import read_weights, write_beside
from mattekd.train_loss import hardest_mean
from mattekd.training.tasks import StepInfo
from mattekd.training.tasks.base import hard_share
from tests.support.jobs import assert_same_training, changed, latest, steps
from tests.support.networks import calibrated
from tests.support.processes import train, zero

FRAMES = 9


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A folder with a network, frames, a fusion network that is far from its start, and a run."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("keyframes")
    calibrated("mobilenetv3", root)
    (root / "frames").mkdir()
    for number, frame in enumerate(example_clip((64, 48), FRAMES)):
        Image.fromarray(frame).save(root / f"frames/{number}.png")
    fusion = FusionNetwork()
    fusion.last.bias.data.fill_(0.3)
    write_beside(root / "fusion.safetensors", fusion.state_dict(prefix="fusion."))
    infer(root, root / "plain")
    return root


def infer(root, output, *more):
    source = [f"--checkpoint={root}/mobilenetv3.pth", f"--input-source={root}/frames"]
    cli.main(["infer", *source, f"--output-alpha={output}", "--seq-chunk=2", *more])
    return read(output)


def read(folder):
    return np.array([Image.open(folder / f"{n}.png") for n in range(FRAMES)], int)


@pytest.mark.parametrize("learned", [False, True])
def test_a_keyframe_is_exact_and_reaches_both_ways_but_no_further(clip, tmp_path, learned):
    plain, fusion = (
        read(clip / "plain"),
        [f"--fusion-checkpoint={clip}/fusion.safetensors"] * learned,
    )
    Image.new("L", (64, 48), 255).save(tmp_path / "key.png")
    keys = [f"--keyframe=3={tmp_path}/key.png", "--keyframe-reach=2", *fusion]
    result = infer(clip, tmp_path / "out", *keys)
    assert (result[3] == 255).all()
    assert [n for n in range(FRAMES) if (result[n] != plain[n]).any()] == [1, 2, 3, 4, 5]
    assert (result >= plain).all()
    assert (255 - result[[2, 4]]).mean() < (255 - plain[[2, 4]]).mean() / 2

    # The network's own output corrects nothing, and stops the other keyframe.
    stopped = infer(clip, tmp_path / "out", *keys, f"--keyframe=4={clip}/plain/4.png")
    assert (stopped[4:] == plain[4:]).all()
    assert (stopped[:4] == result[:4]).all()
    assert (
        infer(clip, tmp_path / "out", f"--keyframe=4={clip}/plain/4.png", *fusion) == plain
    ).all()


def carried(root, frames, old, truth):
    seen = Appearance.seen_by(load_network(root / "mobilenetv3.pth"), frames, old)
    return carry(seen.at(slice(1)), truth[:1], seen.at(slice(1, None)))


@pytest.mark.parametrize("move", [(0, 0), (1, 3), (-2, -1)])
def test_a_correction_one_pixel_wide_follows_its_edge(clip, move):
    old, truth = torch.zeros(2, 1, 1, 64, 96)
    old[..., 20:44, 30:59] = truth[..., 20:44, 30:60] = 1
    old, truth = (torch.cat([x, x.roll(move, (2, 3))]) for x in (old, truth))
    frames = 0.2 + truth * torch.tensor([0.7, 0.1, 0.4]).view(3, 1, 1)
    new = (old[1:] + plain_change(carried(clip, frames, old, truth), old[1:])).clamp(0, 1)
    assert (new - truth[1:]).abs().sum() < 0.25 * (old - truth)[1:].abs().sum()


def test_a_frame_without_the_mistake_is_left_alone(clip):
    truth, frames = torch.full((2, 1, 32, 32), 0.5), torch.rand(1, 3, 32, 32).expand(2, -1, -1, -1)
    old = truth.clone()
    old[0, :, 8:20] = 0.1
    assert plain_change(carried(clip, frames, old, truth), old[1:]).abs().max() < 1e-5


def test_a_correction_follows_its_object(clip):
    frames = torch.full((2, 3, 64, 96), 0.2)
    frames[0, 0, 24:40, 16:32] = frames[1, 0, 24:40, 32:48] = 1
    truth = (frames[:, :1] == 1).float()
    _, added, removed = carried(clip, frames, 0 * truth, truth)[0]
    assert added[truth[1, 0] > 0].mean() > 0.7
    assert added[truth[0, 0] > 0].mean() < 0.15
    assert not removed.any()


def test_only_the_frames_within_reach_are_held_back(clip):
    taken, frame = [], TimedFrame(example_clip((64, 48), 1)[0], "", Fraction(0), Fraction(1))
    stream = (
        taken.append(n) or (frame, (frame.pixels, np.zeros((48, 64), np.uint8))) for n in range(500)
    )
    correct = Corrector(
        load_network(clip / "mobilenetv3.pth"), {400: clip / "plain/0.png"}, 3, None, None
    )
    assert max(len(taken) - given for given, _ in enumerate(correct(stream), 1)) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keyframe=9=plain/0.png", "--keyframe 9: the clip's frames are 0 to 8"),
        ("--keyframe=1=small.png", "small.png is 8×8, but the images that it goes with are 64×48"),
        ("--keyframe=plain/0.png", "takes N=FILE"),
        ("--keyframe=1=plain/0.png --keyframe=1=plain/1.png", "once for each N"),
        ("--fusion-checkpoint=fusion.safetensors", "needs a --keyframe"),
        ("--keyframe=1=plain/0.png --fusion-checkpoint=mobilenetv3.pth", "adapters or fusion"),
    ],
)
def test_bad_keyframes(clip, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(shutil.copytree(clip, tmp_path / "copy"))
    Image.new("L", (8, 8)).save("small.png")
    with pytest.raises(SystemExit, match=message):
        infer(clip, tmp_path / "out", *flags.split())
    assert not (tmp_path / "out").exists()


def test_the_fusion_network_has_mivos_size():
    assert sum(p.numel() for p in FusionNetwork().parameters()) == 39_905


def test_fusion_needs_a_trained_network(make_job):
    with pytest.raises(MattekdError, match="Give it as --checkpoint"):
        make_job(passes="fusion")


def test_fusion_trains_on_a_frozen_network_and_resumes_exactly(flags, clip, tmp_path):
    settings = {"passes": "fusion", "checkpoint": clip / "mobilenetv3.pth", "config": zero(3)}
    settings |= {"resume": "auto", "schedule_steps": 3, "hard_pixel_share": 0.15}
    for run, count in (("whole", 3), ("resumed", 1), ("resumed", 3)):
        train(flags(run, max_steps=count, **settings), ranks=2).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")
    assert not changed(read_weights(settings["checkpoint"]), latest(tmp_path / "whole").weights)
    from_file, from_folder = (
        load_fusion(tmp_path / "whole/ckpt" / n) for n in ("fusion.safetensors", "")
    )
    assert not changed(from_file.state_dict(), from_folder.state_dict())
    assert from_file.last.weight.any()


def test_mistakes_are_made_on_purpose_in_some_samples(make_job, teacher):
    job = make_job(passes="fusion", checkpoint=teacher, batch_size_per_gpu=40)
    _, (batch,) = next(steps(job, 1))
    for name in ("lost", "kept"):
        assert 3 < batch[name].flatten(1).any(1).sum() < 22


def test_the_hard_pixel_loss_and_its_schedule(make_job):
    error = torch.tensor([[1.0, 5, 2, 3], [0, 0, 8, 0]]).view(1, 2, 1, 2, 2)
    assert hardest_mean(error, 0.5) == (5 + 3 + 8 + 0) / 4
    shares = [hard_share(Settings(hard_pixel_share=0.15), done) for done in (0, 0.2, 0.35, 0.5, 1)]
    assert shares == pytest.approx([1, 1, 0.575, 0.15, 0.15])
    jobs = [make_job(hard_pixel_share=share) for share in (1, 0.1)]
    every, hard = (job.learner.step(*next(steps(job, 1)), StepInfo(1, 1)).scalars for job in jobs)
    assert hard["train_lr_pha_l1"] > 1.2 * every["train_lr_pha_l1"]
    assert hard["train_lr_fgr_l1"] == every["train_lr_fgr_l1"]
