"""The pieces that `mattekd distill` is made of, as settings of the trainer."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import mattekd
from mattekd.dataset.sampling import Crop, seeded
from mattekd.dataset.sets.labelled import draw_whole_frame
from mattekd.dataset.sources.labels import shown_to_teacher
from mattekd.distill.taps import read_taps
from mattekd.errors import MattekdError
from mattekd.model import load_network
from mattekd.model.parts import Call
from mattekd.storage.checkpoint import newest_checkpoint
from tests.support.footage_recipe import LAYERS, LONG_FIRST, footage_settings
from tests.support.jobs import assert_same_training, changed, latest, steps
from tests.support.processes import metrics, train, zero


@pytest.fixture
def settings(keyer, people, tmp_path):
    return footage_settings(keyer, people, tmp_path)


@pytest.mark.parametrize(
    ("stage", "quantize"),
    [(2, None), *(pytest.param(stage, "int8", marks=pytest.mark.slow) for stage in (2, 3))],
)
def test_it_resumes_to_the_bit_on_two_ranks_in_fp16(flags, settings, tmp_path, stage, quantize):
    settings |= {
        "config": zero(stage, "fp16"),
        "quantize": quantize,
        "distill": True,
        "distill_terms": LAYERS,
        "disable_validation": False,
        "ema_decay": 0.9,
        "num_workers": 1,
        "resume": "auto",
        "seed": LONG_FIRST,
    }
    output = train(flags("whole", **settings, max_steps=5), ranks=2).succeed()
    assert "Labelling held-out" in output
    assert "valid_clips_pha_dtssd" in metrics(tmp_path / "whole")[0]
    output = train(flags("parts", **settings, max_steps=2), ranks=2).succeed()
    assert "Labelling" not in output
    carried = [key for key in latest(tmp_path / "parts").optimizer if key.startswith("carried/")]
    assert len(carried) == 2 * 2 * 4  # Ranks, networks and states.
    train(flags("parts", **settings, max_steps=5), ranks=2).succeed()
    assert_same_training(tmp_path / "whole", tmp_path / "parts")
    assert load_network(tmp_path / "whole/ckpt/best-mad.pth").frame_size == 64


@pytest.mark.slow
def test_held_out_clips_of_unequal_length_are_validated_in_zero_3(flags, settings, tmp_path):
    settings |= {"config": zero(3), "disable_validation": False, "max_steps": 1}
    scores = []
    for ranks in (1, 2):
        train(flags(str(ranks), **settings), ranks=ranks).succeed()
        scores.append(metrics(tmp_path / str(ranks))[0]["valid_pha_mad"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize("labelled", ["stored", "by the teacher", "true"])
def test_a_stream_gives_the_states_of_one_long_clip(make_job, settings, data, keyer, labelled):
    settings |= {"freeze_bn": True, "lr": 1e-12, "distill": True, "distill_terms": LAYERS}
    if labelled != "stored":
        settings["labels"] = None
    if labelled == "true":
        settings |= {"prefix": data, "passes": "matting", "unlabeled": None}
    job, clips = make_job(**settings, seed=LONG_FIRST), []
    for current, (batch,) in steps(job, 3):
        job.learner.step(current, [batch], goes_on=True)
        clips.append(batch)
    whole = {key: torch.cat([each[key] for each in clips], 1) for key in batch}
    src = current.source(current.label(whole, job.learner.teachers.label))
    states = job.learner.carried.of(current.name, 0)
    networks = {"student": job.learner.task.network, "teacher-matting": load_network(keyer)}
    for role, network in networks.items():
        expected = network.run(src, current.call).rec
        torch.testing.assert_close(list(states[role]), expected, rtol=0, atol=1e-4)


def test_kept_channels_are_compared_with_no_adapter(make_job, settings, keyer):
    job = make_job(**settings, distill=True, distill_terms=LAYERS)
    task = job.learner.task
    assert not list(task.distiller.parameters())
    current, (batch,) = next(steps(job, 1))
    tap = "decoder.decode2"
    ours, theirs = (
        read_taps(network, batch["img"], current.call, [tap])[1][tap]
        for network in (task.network.train(), load_network(keyer))
    )
    expected = (ours - theirs[:, :, task.kept.by_tap()[tap]]).square().mean()
    before = job.learner.engine.weights()
    logged = job.learner.step(current, [batch]).scalars[f"distill_unlabeled/layers/{tap}"]
    assert logged.item() == pytest.approx(expected.item(), rel=1e-4)
    assert "network.refiner.conv.0.weight" in changed(before, job.learner.engine.weights())


def test_quantize_trains_with_the_roundings_of_8_bits(make_job):
    def loss(job):
        current, batches = next(steps(job, 1))
        return job.learner.step(current, batches).scalars[current.tag("total")].item()

    plain, by_hand, asked = (
        make_job(model_variant="tiny", passes="matting", quantize=quantize)
        for quantize in (None, None, "int8")
    )
    by_hand.learner.task.network.round({"decoder": "w8a8"})
    assert loss(plain) != loss(by_hand) == loss(asked)


def test_samples_have_the_size_asked_for_up_to_a_limit():
    def longest(size):
        return max(max(draw_whole_frame(seeded(n), size)) for n in range(20))

    limit = longest(2048)
    assert longest(4096) == limit
    assert [longest(size) for size in (64, 192, limit)] == [64, 192, limit]


def test_stored_labels_are_the_teachers_mattes(make_job, settings, keyer):
    held_out = make_job(**settings, disable_validation=False).plan.sets["valid"]
    for index in range(len(held_out)):
        sample = held_out.load(index, seeded(0), Crop(1, 1))
        pictures = np.stack(shown_to_teacher(held_out.store.footage, held_out.pieces[index]))
        src = torch.from_numpy(pictures).movedim(-1, 1)[None] / 255
        expected = 255 * load_network(keyer).run(src, Call.matting(1)).pha[0].movedim(1, -1)
        assert (torch.from_numpy(sample["pha"]) - expected).abs().max() < 0.51
        assert np.abs(sample["img"].astype(int) - pictures).mean() < 3


def test_a_changed_file_is_labelled_again_and_a_moved_one_is_not(settings, people, tmp_path):
    def label(footage):
        own = {name: value for name, value in settings.items() if value is not None}
        own |= {"unlabeled": footage, "max_steps": 1, "seq_length_lr": 2, "num_workers": 0}
        own |= {"widths": None, "checkpoint_dir": footage / "../c", "log_dir": footage / "../l"}
        mattekd.train(**own, disable_mixed_precision=True)
        return set(settings["labels"].glob("*/*.zip"))

    first, moved = label(shutil.copytree(people, tmp_path / "a/f")), tmp_path / "b/f"
    shutil.copytree(people, moved)
    Image.open(moved / "0.jpg").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(moved / "0.jpg")
    assert len(label(moved) - first) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_variant": "mobilenetv3"}, "cannot inherit the weights of a tiny"),
        ({"widths": "{decode1: 12}"}, "the teacher's only 8"),
        ({"unlabeled": None, "passes": None}, "--labels needs the footage"),
    ],
)
def test_what_cannot_work_is_refused(make_job, settings, changes, cause):
    with pytest.raises(MattekdError, match=cause):
        make_job(**settings | changes)


def test_weights_that_did_not_inherit_cannot_claim_to(make_job, settings, keyer):
    with pytest.raises(MattekdError, match="did not inherit"):
        make_job(**settings | {"checkpoint": keyer, "model_variant": "tiny", "widths": None})


def test_a_later_stage_keeps_the_inherited_channels(flags, settings, tmp_path):
    for stage in "ab":
        (tmp_path / f"{stage}.yaml").write_text("max_steps: 1")
    stages = ["--stages", str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml")]
    output = train([*flags(**settings, distill=True, distill_terms=LAYERS), *stages]).succeed()
    assert output.count("Refitting") == 1
    first, second = (newest_checkpoint(tmp_path / "run/ckpt" / stage)[1] for stage in "ab")
    assert not changed(first.adapters, second.adapters)
    assert changed(first.weights, second.weights)


def test_a_stop_while_labelling_ends_the_run_cleanly(flags, settings, tmp_path):
    (tmp_path / "run/ckpt").mkdir(parents=True)
    (tmp_path / "run/ckpt/STOP").touch()
    assert "Stopped while labelling" in train(flags(**settings)).succeed()
    assert not list((tmp_path / "run/ckpt").iterdir())
