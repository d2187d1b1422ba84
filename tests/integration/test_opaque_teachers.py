"""Teachers that give only mattes: ONNX files, and a plugin's modules."""

import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from mattekd import MattekdError
from mattekd.config.settings import Settings
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.distill.listing import list_taps
from mattekd.distill.teachers.frozen import Teacher
from mattekd.distill.teachers.plugged import TEACHERS
from mattekd.export.onnx import serialize_onnx
from mattekd.inference.in_torch import to_floats
from mattekd.model import load_network
from mattekd.model.parts import Call
from mattekd.training.teachers import load_teachers, teacher_sources
from tests.support.footage_recipe import LONG_FIRST
from tests.support.jobs import assert_same_training, iterate, latest
from tests.support.processes import metrics, train, zero
from tests.support.videos import counting_frames, write_video

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = {"teacher_mean": ",".join(map(str, MEAN)), "teacher_std": ",".join(map(str, STD))}
UNIT = {"teacher_mean": "0", "teacher_std": "1"}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class OnePicture(Function):
    def forward(self, pictures):
        return self.function(pictures)[1]


def red(pictures):
    """Undo ImageNet's normalisation, and take the red channel for the matte."""
    return pictures[:, :1] * STD[0] + MEAN[0]


@pytest.fixture
def exported(tmp_path):
    """Return a function that writes a function of pictures as an ONNX file."""

    def write(function, *inputs, fixed=False):
        inputs, path = inputs or (torch.zeros(1, 3, 32, 64),), tmp_path / "teacher.ONNX"
        names = [f"input{n}" for n in range(len(inputs))]
        axes = None if fixed else {name: {0: "n", 2: "h", 3: "w"} for name in names}
        with warnings.catch_warnings(action="ignore"):
            module = function if isinstance(function, nn.Module) else Function(function)
            torch.onnx.export(
                module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False
            )
        return path

    return write


@pytest.fixture
def plugged(monkeypatch):
    def register(function):
        monkeypatch.setitem(TEACHERS, "mine", lambda: Function(function))
        return "mine"

    return register


def load(teacher, **settings):
    settings = Settings(distill=True, teacher_checkpoint=teacher, **settings)
    return load_teachers(teacher_sources(settings), settings, torch.device("cpu"))["matting"]


def labels(network, src, ratio=1):
    return torch.cat(Teacher(network)(src, Call.matting(ratio))[1:3], dim=2)


def smooth_clips(height, width):
    frames = nn.functional.interpolate(torch.rand(4, 3, 2, 2), (height, width), mode="bilinear")
    return frames.unflatten(0, (2, 2))


def test_an_export_gives_the_labels_of_its_weights(teacher, tmp_path):
    network = load_network(teacher)
    network.refiner.conv[-1].weight.data.normal_(std=0.1)
    network.project_mat.conv.bias.data[3] = 0.5  # Clamping would hide a difference.
    (tmp_path / "teacher.onnx").write_bytes(serialize_onnx(network))
    recurrent, noise = load(tmp_path / "teacher.onnx"), torch.rand(2, 3, 3, 112, 144)
    # Its statistics fit halved noise. On other frames its features run to hundreds.
    for src, ratio in ((nn.functional.avg_pool3d(noise, (1, 2, 2)), 1), (noise, 0.5)):
        expected = labels(network, src, ratio)
        assert expected[:, :, 3].std() > 0.02
        assert (labels(recurrent, src, ratio) - expected).abs().max() < 1e-3
    call = Call.matting(0.5)
    carried_on = call._replace(rec=tuple(recurrent.run(src[:, :2], call).rec))
    assert (recurrent.run(src[:, 2:], carried_on).pha - expected[:, 2:, 3:]).abs().max() < 1e-3
    forgetful = labels(recurrent, src[:, 2:], 0.5)
    assert (forgetful - expected[:, 2:]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("function", "fixed", "dtype", "settings"),
    [
        (red, False, torch.float, IMAGENET),
        (red, True, torch.half, IMAGENET),
        (
            lambda x: (x[:, 0] + 1) / 2,
            False,
            torch.float,
            {"teacher_mean": 0.5, "teacher_std": 0.5},
        ),
        (lambda x: (x[:, :1].logit(1e-4), x), True, torch.float, {"teacher_logits": True, **UNIT}),
    ],
)
def test_a_picture_teacher_is_fed_as_the_settings_say(exported, function, fixed, dtype, settings):
    path = exported(function, torch.zeros(1, 3, 32, 64, dtype=dtype), fixed=fixed)
    src = smooth_clips(80, 112)
    result = labels(load(path, **settings), src)
    assert torch.equal(result[:, :, :3], src)
    assert (result[:, :, 3] - src[:, :, 0]).abs().max() < 0.01


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("axis", [1, 3])
def test_channels_may_be_last_and_classes_two(exported, axis, classes, logits):
    def segment(pictures):
        person = pictures.narrow(axis, 1, 1)
        if classes == 1:
            return person.logit(1e-6) if logits else person
        both = torch.cat([1 - person, person], axis)
        return both.log() if logits else both

    path = exported(segment, torch.rand(1, 3, 32, 64).movedim(1, axis), fixed=True)
    src = smooth_clips(32, 64)
    result = labels(load(path, teacher_logits=logits, **UNIT), src)
    torch.testing.assert_close(result[:, :, 3], src[:, :, 1])


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_of_several_outputs_the_largest_matte_is_taken(exported, order):
    path = exported(lambda x: (1 - x[:, :1, ::8, ::8], x + 0, x[:, 1:2])[order])
    src = smooth_clips(64, 96)
    assert torch.equal(labels(load(path, **UNIT), src)[:, :, 3], src[:, :, 1])


@pytest.mark.parametrize(
    ("size", "ratio", "seen"),
    [
        (None, 1, (160, 256)),
        (None, 0.25, (32, 64)),
        (512, 0.25, (320, 512)),
        ("40,50", 1, (50, 40)),
    ],
)
def test_the_size_at_which_a_picture_teacher_sees(exported, size, ratio, seen):
    path = exported(lambda x: x[:, :1] * 0 + x.shape[2] / 1e3 + x.shape[3] / 1e6)
    result = labels(load(path, teacher_size=size, **UNIT), torch.rand(1, 1, 3, 160, 250), ratio)
    assert divmod(round(result[0, 0, 3, 0, 0].item() * 1e6), 1000) == seen


def test_weights_in_a_second_file_are_found(exported):
    module = nn.Sequential(nn.Conv2d(3, 1, 11, padding=5), nn.Sigmoid())
    path, src = exported(module), torch.rand(1, 1, 3, 32, 32)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data")
    assert (path.parent / "weights.data").exists()
    torch.testing.assert_close(labels(load(path, **UNIT), src)[0, :, 3:], module(src[0]))


@pytest.mark.parametrize(
    ("function", "shapes", "settings", "message"),
    [
        (red, [], {"teacher_mean": 0}, "needs --teacher-mean and --teacher-std"),
        (red, [], {"teacher_mean": "0,0"}, "--teacher-mean takes one number or three"),
        (lambda x: 9 * red(x), [], IMAGENET, "runs from .* add --teacher-logits"),
        (red, [], {"teacher_logits": True, **UNIT}, "Leave --teacher-logits out"),
        (red, [(1, 3, 32, 64)], {"teacher_size": 512, **UNIT}, "takes only 64×32"),
        (lambda x: x + 1, [], UNIT, r"\(1, 3, 64, 96\), which is not one matte"),
        (lambda x: red(x) + torch.zeros(32, 64), [], UNIT, "of 96×64, and may need another"),
        (lambda x: x + 1, [(1, 32, 32, 4)], UNIT, r"takes one picture \(N, 3, H, W\)"),
        (torch.add, [(1, 3, 8, 8)] * 2, UNIT, "A --plugin can wrap any other"),
    ],
)
def test_an_onnx_file_that_does_not_fit(exported, function, shapes, settings, message):
    path = exported(function, *map(torch.zeros, shapes), fixed=bool(shapes))
    with pytest.raises(MattekdError, match=message):
        load(path, **settings)


def test_other_files_and_names_are_called_what_they_are(plugged, tmp_path):
    (tmp_path / "cut.onnx").write_text("not ONNX")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.Conv2d(3, 1, 1)).save(tmp_path / "script.pth")
    plugged(red)
    for teacher, message in [
        (tmp_path / "cut.onnx", r"Cannot read .*cut\.onnx as ONNX"),
        (tmp_path / "absent.onnx", "No such file"),
        (tmp_path / "script.pth", r"script\.pth is a TorchScript file"),
        ("mien", "nor a teacher that a --plugin registers. Did you mean 'mine'"),
    ]:
        with pytest.raises(MattekdError, match=f"^--teacher-checkpoint: .*{message}"):
            load(teacher)
    with pytest.raises(MattekdError, match=r"cut\.onnx has no features"):
        list_taps(str(tmp_path / "cut.onnx"), "**", 64)


@pytest.mark.slow
def test_an_export_of_one_size_is_refused(teacher, tmp_path):
    (tmp_path / "fixed.onnx").write_bytes(serialize_onnx(load_network(teacher), (96, 64), 1))
    with pytest.raises(MattekdError, match="export them without --size"):
        load(tmp_path / "fixed.onnx")


def test_a_modules_foreground_is_used_and_the_students_frames_are_safe(plugged, caplog):
    name = plugged(lambda src: [src.mul_(0.5), src[:, :, :1, ::2, ::2] * 0 + 1.01, "a state"])
    src = torch.rand(2, 2, 3, 32, 48)
    result = labels(load(name, teacher_logits=True), src)
    assert torch.equal(result, torch.cat([src / 2, torch.ones(2, 2, 1, 32, 48)], dim=2))
    assert "--teacher-logits is not used" in caplog.text


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda src: src[0, :, :1], r"alpha of the teacher 'mine' must be \(B, T, 1, H, W\)"),
        (lambda src: (src[:, :, :1], src), r"must be \(B, T, 1, H, W\), not \(1, 2, 3, 64, 96\)"),
        (lambda src: 255 * src[:, :, :1], "to 255, and not from 0 to 1"),
        (lambda src: (src[:, :, :1] - 0.5).sqrt(), "runs from nan to nan"),
        (lambda src: {"alpha": src}, "must be `alpha` or `foreground, alpha`"),
    ],
)
def test_a_module_that_does_not_fit(plugged, function, message):
    with pytest.raises(MattekdError, match=message):
        load(plugged(function))


@pytest.mark.parametrize("term", ["standardized", "cosine", "segmentation", "foreground"])
def test_a_term_that_needs_features_says_so(make_job, plugged, term):
    name = plugged(lambda src: src[:, :, :1])
    with pytest.raises(MattekdError, match=f"'{term}': .*'mine' has no features.* term alpha"):
        make_job(distill=True, teacher_checkpoint=name, distill_terms=f"{{{term}: }}")


def test_they_teach_beside_a_teacher_with_features(make_job, distilling, exported, plugged):
    extras = f"{{file: '{exported(red)}', module: {plugged(lambda src: (src, src[:, :, 1:2]))}}}"
    job = make_job(extra_teachers=extras, train_hr=True, **IMAGENET, **distilling)
    scalars = {tag: v for step in iterate(job, 1) for tag, v in step.scalars.items()}
    for tag in ("lr/layers/", "lr/alpha_file/pha", "hr/alpha_file/pha", "hr/alpha_module/pha"):
        assert any(name.startswith(f"distill_{tag}") for name in scalars)
    assert all(map(math.isfinite, scalars.values()))


def test_a_module_may_be_torchscript(monkeypatch):
    class Keyer(nn.Module):
        def forward(self, src):
            return [src, src[:, :, :1]]

    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(Keyer())
    monkeypatch.setitem(TEACHERS, "scripted", lambda: scripted)
    network, src = load("scripted"), torch.rand(1, 2, 3, 16, 16)
    network.load_state_dict(network.state_dict())
    assert torch.equal(labels(network, src)[:, :, 3], src[:, :, 0])


def test_footage_with_a_folder_of_mattes(make_job, distilling, tmp_path):
    """The layout of the docs. A frame's matte is its own grey, so a wrong pairing shows."""
    frames, shots = 255 - counting_frames(6)[:, 16:, 16:] * 12, tmp_path / "shots"
    for video in ("img/take1.mp4", "img/take2.mov", "pha/take2_pha.mp4"):
        write_video(shots / video, frames)
    for pattern, first in (
        ("pha/take1/{:05}.png", 0),
        ("img/take3/{:04}.jpg", 1),
        ("pha/take3/{:04}.png", 1),
    ):
        for number, frame in enumerate(frames, first):
            (path := shots / pattern.format(number)).parent.mkdir(exist_ok=True)
            Image.fromarray(frame).save(path)
    job = make_job(prefix=None, videomatte_dir=shots, **distilling)
    people = job.plan.sets["lr"].people
    assert len(people.clips) == 3
    for clip in people.clips:
        for source in people.open(clip, np.arange(6)):
            greys = [source.decode(frame, 1).mean() for frame in source.frames]
            assert greys == pytest.approx(255 - 48 * np.arange(6), abs=3)
    (step,) = iterate(job, 1)
    assert step.scalars["train_lr_pha_l1"] > 0
    assert step.scalars["train_lr_distill"] > 0


def test_a_teachers_fault_is_not_blamed_on_the_footage(make_job, plugged, people, tmp_path):
    name = plugged(lambda src: src[:, :, :1] * (1 if src.shape[1] == 2 else 255))
    with pytest.raises(MattekdError, match=r"^The teacher mine gave .* on all of .*0\.jpg"):
        make_job(teacher_checkpoint=name, unlabeled=people, labels=tmp_path / "labels")


@pytest.mark.slow
def test_a_picture_teacher_trains_a_student(flags, exported, keyer, people, tmp_path):
    network = load_network(keyer).requires_grad_(False)
    settings = {"teacher_checkpoint": exported(OnePicture(network).eval()), "unlabeled": people}
    settings |= {"model_variant": "tiny", "passes": "unlabeled", "lr": 0.01, **UNIT}
    train(flags(max_steps=120, epoch_end=120, batch_size_per_gpu=2, **settings)).succeed()
    unseen = [example_clip((64, 64), 1, seed)[0] for seed in range(200, 216)]
    src = to_floats(unseen, torch.device("cpu"))
    wanted, learned = network(src)[1], load_network(tmp_path / "run/ckpt")(src)[1]
    error, of_a_constant = ((pha - wanted).abs().mean() for pha in (learned, wanted.median()))
    print(f"The student is off by {error:.3f}, and the best constant by {of_a_constant:.3f}.")
    assert error < of_a_constant / 2


@pytest.mark.slow
def test_two_ranks_in_fp16_resume_exactly(flags, exported, keyer, people, tmp_path):
    (recurrent := tmp_path / "keyer.onnx").write_bytes(serialize_onnx(load_network(keyer)))
    settings = {"teacher_checkpoint": recurrent, "extra_teachers": f"{{red: '{exported(red)}'}}"}
    settings |= {"unlabeled": people, "passes": "unlabeled", "distill": True, **IMAGENET}
    settings |= {"stream_length": 4, "seed": LONG_FIRST, "model_variant": "tiny"}
    settings |= {"config": zero(2, "fp16"), "resume": "auto"}
    for run, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        output = train(flags(run, max_steps=steps, **settings), ranks=2).succeed()
    assert output.count("Changed since") == 1
    assert_same_training(tmp_path / "whole", tmp_path / "resumed")
    assert metrics(tmp_path / "whole")[-1]["distill_unlabeled/alpha_red/pha"] > 0
    assert any("/teacher-matting/" in key for key in latest(tmp_path / "whole").optimizer)
