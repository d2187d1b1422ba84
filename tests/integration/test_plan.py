import random
from collections import Counter
from itertools import islice

import pytest

from mattekd.config.settings import Settings
from mattekd.training.passes import iteration_of
from mattekd.training.plan import Plan
from tests.support.jobs import latest
from tests.support.processes import train


class Sized:
    size = 128

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


def plans(length, batch=1, accumulation=1, ranks=1, names=("lr", "seg_video", "seg_image"), **more):
    settings, sets = Settings(seq_length_lr=3, **more), dict.fromkeys(names, Sized(length))
    slots = iteration_of(settings, batch, sets)
    return [Plan(settings, 1, slots, sets, accumulation, rank, ranks) for rank in range(ranks)]


def draws(plans, progress, name):
    (current,) = (each for each in plans[0].passes(progress) if each.name == name)
    return [d for plan in plans for r in plan.requests(progress, current) for d in r.draws]


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_sees_every_sample_once_however_the_layout_changes(seed):
    rng, seen = random.Random(seed), Counter()
    length = rng.randint(1, 60)
    progress = plans(length, epoch_start=2)[0].start()
    while progress.epoch == 2:
        ranks = plans(length, *(rng.randint(1, 3) for _ in range(3)), epoch_start=2)
        seen.update(draw.sample for draw in draws(ranks, progress, "lr") if draw.epoch == 2)
        progress = ranks[0].advance(progress)
    assert seen == Counter(range(length))
    assert progress.epoch == 3


@pytest.mark.parametrize("seed", range(20))
def test_remaining_counts_down_to_the_end(seed):
    rng = random.Random(seed)
    limit = rng.choice([None, rng.randint(1, 30)])
    (plan,) = plans(
        rng.randint(1, 20), rng.randint(1, 4), epoch_start=1, epoch_end=4, max_steps=limit
    )
    progress, total = plan.start(), min(3 * plan.iterations_per_epoch, limit or 999)
    for left in range(total, 0, -1):
        assert plan.remaining(progress) == left
        progress = plan.advance(progress)
    assert plan.remaining(progress) == 0


def test_a_step_has_the_same_samples_and_crop_however_it_is_spread():
    layouts = [plans(50, batch=4), plans(50, 2, ranks=2), plans(50, accumulation=2, ranks=2)]
    progress = layouts[0][0].advance(layouts[0][0].start())
    for name, count in (("lr", 4), ("seg_image", 12)):
        (samples,) = {frozenset(draws(ranks, progress, name)) for ranks in layouts}
        assert len(samples) == count
    assert (
        len({next(plan.requests_from(progress)).crop for ranks in layouts for plan in ranks}) == 1
    )


def test_segmentation_passes_take_turns_unless_one_is_missing():
    def order(*names):
        (plan,) = plans(9, names=names, max_steps=2)
        return [request.set_name for request in plan.requests_from(plan.start())]

    assert order("lr", "seg_video", "seg_image") == ["lr", "seg_video", "lr", "seg_image"]
    assert order("lr", "hr", "seg_image") == ["lr", "hr", "seg_image"] * 2
    assert order("lr") == ["lr", "lr"]


@pytest.mark.parametrize(
    ("shapes", "sides"), [("few", {288, 352, 416, 480}), ("published", set(range(256, 512, 16)))]
)
def test_crops_have_few_sides_or_the_published_ones(monkeypatch, shapes, sides):
    monkeypatch.setattr(Sized, "size", 512)
    (plan,) = plans(100, crop_shapes=shapes)
    crops = [request.crop for request in islice(plan.requests_from(plan.start()), 200)]
    assert {crop.height for crop in crops} == {crop.width for crop in crops} == sides


def test_a_resumed_run_keeps_its_crop_shapes(flags, tmp_path):
    given = {"model_variant": "tiny", "passes": "matting", "resume": "auto"}
    train(flags(**given, max_steps=1, crop_shapes="few")).succeed()
    output = train(flags(**given, max_steps=2)).succeed()
    assert [line for line in output.splitlines() if "crop" in line and "/" not in line] == [
        "  --crop-shapes few"
    ]
    assert latest(tmp_path / "run").state["settings"]["crop_shapes"] == "few"
