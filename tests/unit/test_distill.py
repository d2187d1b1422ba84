"""Taps, pairs and teachers, with no launcher."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

from mattekd import MattekdError, cli
from mattekd.config.settings import Settings
from mattekd.config.terms import parse_terms
from mattekd.distill import Distiller
from mattekd.distill.pairs import find_pairs
from mattekd.distill.survey import TappedNetwork
from mattekd.distill.taps import read_taps
from mattekd.distill.teachers.foundation import Foundation, fetch_foundation
from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.layers import BinaryConv2d
from mattekd.model.parts import Call, Mode, matches
from mattekd.training.links import links_with_passes
from mattekd.training.passes.matting import MattingPass
from mattekd.training.tasks import StepInfo
from mattekd.training.validation import validate
from tests.parity import VARIANTS
from tests.support.jobs import iterate, steps

CALLS = {"lr": Call.matting(1), "hr": Call.matting(0.5), "seg_image": Call(Mode.SEGMENTATION)}
PASSES = [MattingPass(name, 1, 1 if "image" in name else 2, call) for name, call in CALLS.items()]
LAYERS = {"layers": {"kind": "standardized"}}


@pytest.fixture(scope="module")
def networks():
    return {name: TappedNetwork(MattingNetwork(name)) for name in (*VARIANTS, "bimobilenet_float")}


def distilled(network, teacher, terms=LAYERS):
    teachers, settings = {"matting": teacher}, Settings(distill=True, distill_terms=terms)
    passes_of = links_with_passes(parse_terms(terms), network, teachers, PASSES, {}, settings)
    return network, Distiller(network, teachers, list(passes_of)), passes_of


def losses(student, teacher, src, name="lr"):
    network, distiller, passes_of = student
    with distiller.watching([k for k, names in passes_of.items() if name in names], src.shape[:2]):
        teacher.eval().run(src, CALLS[name])
        network.run(src, CALLS[name])
    distiller.loss()
    return distiller.losses


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(VARIANTS, repeat=2)))
@torch.no_grad()
def test_any_two_variants_pair_up_and_fire(networks, ours, theirs):
    network, teacher = networks[ours].network, networks[theirs].network
    student, fired = distilled(network, teacher), set()
    for name in CALLS:
        found = losses(student, teacher, torch.rand(1, 2, 3, 40, 34), name)
        assert torch.stack(list(found.values())).isfinite().all()
        fired |= found.keys()
    assert fired == {link.name for link in student[1].links}
    convolutions = sum(isinstance(module, nn.Conv2d) for module in network.modules())
    assert len(fired) == (convolutions if ours == theirs else 21)


def test_binary_convolutions_are_among_the_pairs(networks):
    student = networks["bimobilenet"]
    binary = {path for path, m in student.network.named_modules() if isinstance(m, BinaryConv2d)}
    twin, other = (
        find_pairs(["convolutions"], student, networks[name])
        for name in ("bimobilenet_float", "mobilenetv3")
    )
    assert len(binary) >= 73
    assert binary <= {pair.student for pair in twin if pair.aligned}
    assert len(binary & {pair.student for pair in other if not pair.aligned}) == 18


def test_a_teacher_with_the_fast_filter_has_no_refiner_pairs(networks):
    teacher = TappedNetwork(MattingNetwork("mobilenetv3", "fast_guided_filter"))
    for student in networks.values():
        pairs = find_pairs(["convolutions"], student, teacher)
        assert not [pair for pair in pairs if pair.student.startswith("refiner")]


def test_the_distillation_loss_alone_gives_the_student_a_gradient(teacher):
    network, frozen = MattingNetwork("bimobilenet"), load_network(teacher)
    student = distilled(network, frozen)
    found = losses(student, frozen, torch.rand(1, 2, 3, 64, 64))
    student[1].loss().backward()
    assert len(found) == 18
    for link in (link for link in student[1].links if link.name in found):
        assert network.get_submodule(link.pair.student).weight.grad.abs().sum() > 0, link.name
    assert all(parameter.grad is None for parameter in frozen.parameters())


@torch.no_grad()
def test_a_copy_of_the_teacher_has_no_loss(teacher):
    network, frozen = load_network(teacher), load_network(teacher)
    assert (
        max(losses(distilled(network, frozen), frozen, torch.rand(2, 2, 3, 32, 32)).values()) == 0
    )


@pytest.mark.parametrize("variant", ["bimobilenet", "mobilenetv3"])  # 18 pairs, and about 80.
@torch.no_grad()
def test_the_size_of_the_loss_does_not_depend_on_shape_or_pairs(teacher, variant):
    frozen = load_network(teacher)
    student = distilled(MattingNetwork(variant), frozen)
    for shape in [(1, 1, 3, 64, 64), (2, 5, 3, 64, 64), (1, 2, 3, 192, 128)]:
        losses(student, frozen, torch.rand(shape))
        assert student[1].loss() == pytest.approx(2, abs=0.2)


@torch.no_grad()
def test_taps_hold_what_the_network_computed():
    network, src = MattingNetwork("mobilenetv3").eval(), torch.rand(2, 3, 3, 32, 48)
    before_relu, gate = "decoder.decode1.conv.1", "decoder.decode3.gru.ih"
    taps = ["f2", "r3", "rgba", "seg", "decoder.decode3", before_relu, gate]
    prediction, read = read_taps(network, src, CALLS["lr"], taps)
    assert torch.equal(read["f2"].flatten(0, 1), network.backbone(src.flatten(0, 1))[1])
    assert torch.equal(read["r3"][:, -1], prediction.rec[2])
    assert torch.equal(read["decoder.decode3"][:, :, 40:], read["r3"])
    assert torch.equal(read["rgba"], torch.cat([prediction.fgr, prediction.pha], dim=2))
    assert read[before_relu].min() < 0
    assert "seg" not in read
    # A GRU's layer runs once a frame.
    alone = read_taps(network, src[1:, :2], CALLS["lr"], [gate])[1]
    torch.testing.assert_close(read[gate][1:, :2], alone[gate])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a.*", ["a.b"]),
        ("a*", ["a", "ab"]),
        ("a.**", ["a.b", "a.b.c"]),
        ("**.c", ["a.b.c", "c"]),
        ("[ac]", ["a", "c"]),
    ],
)
def test_patterns(pattern, expected):
    assert [tap for tap in ("a", "ab", "a.b", "a.b.c", "c") if matches(tap, pattern)] == expected


def test_a_pair_takes_part_in_the_passes_that_suit_it(networks):
    terms = {
        "temporal": {"taps": ["aspp"]},
        "alpha": None,
        "segmentation": None,
        "l2": {"taps": ["refiner", {"f1": "f2"}], "passes": ["hr", "segmentation"]},
    }
    student = distilled(networks["bimobilenet"].network, networks["mobilenetv3"].network, terms)
    assert {link.name: set(names) for link, names in student[2].items()} == {
        "temporal/aspp": {"lr", "hr"},
        "alpha/pha": {"lr", "hr"},
        "segmentation/seg": {"seg_image"},
        "l2/refiner": {"hr"},
        "l2/f1": {"hr", "seg_image"},
    }
    assert {key: tuple(v.shape[:2]) for key, v in student[1].adapters.state_dict().items()} == {
        "temporal:aspp:aspp.weight": (128, 128),
        "l2:f1:f2.weight": (24, 16),
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"taps": ["asp"]}, "term 'l2': the student has no tap 'asp'. Did you mean 'aspp'"),
        ({"taps": ["backbone.feature.3"]}, "the teacher has no tap 'backbone.feature.3'"),
        ({"taps": [{"pha": "seg"}]}, "the teacher's seg does not run in the lr pass"),
        ({"taps": ["f1", {"f1": "f2"}]}, "two partners"),
        ({"taps": ["f2"], "adapter": "no"}, "32 channels cannot match 24"),
        ({"taps": ["seg"], "passes": "matting"}, "No tap of the student pairs"),
    ],
)
def test_bad_taps(networks, keys, message):
    with pytest.raises(MattekdError, match=message):
        distilled(networks["bimobilenet"].network, networks["mobilenetv3"].network, {"l2": keys})


def test_a_pair_that_does_not_fire_is_an_error(networks):
    network = networks["mobilenetv3"].network
    distiller = distilled(network, networks["bimobilenet"].network, {"alpha": None})[1]
    with distiller.watching():
        network(torch.rand(1, 2, 3, 32, 32))
    with pytest.raises(MattekdError, match="teacher's side of alpha/pha did not run"):
        distiller.loss()


def test_nothing_is_held_between_passes_or_during_validation(make_job, distilling):
    job = make_job(disable_validation=False, **distilling)
    made, student = [], job.learner.task
    hook = student.distiller.register_forward_pre_hook(
        lambda _module, inputs: made.extend(
            weakref.ref(x) for side in (inputs[0], inputs[1]["matting"]) for x in side.values()
        )
    )
    iterate(job, 1)
    count = len(made)
    validate(job, interrupted=lambda: False)
    hook.remove()
    gc.collect()
    assert len(made) == count > 0
    assert not any(reference() is not None for reference in made)
    networks = student.network, job.learner.teachers.engines["matting"].module.network
    assert not any(module._forward_hooks for network in networks for module in network.modules())


def test_terms_are_summed_with_their_scheduled_weights(make_job, distilling):
    terms = "{alpha: {weight: 3}, l2: {taps: [f1, f2], weight: 2, schedule: {0: 1, 1: 0}}}"
    job = make_job(distill_terms=terms, **distilling)
    logged = job.learner.step(*next(steps(job, 1)), StepInfo(75, 100)).scalars
    alpha, f1, f2 = (logged[f"distill_lr/{name}"] for name in ("alpha/pha", "l2/f1", "l2/f2"))
    assert logged["train_lr_distill"] == pytest.approx(3 * alpha + 2 * 0.25 * (f1 + f2) / 2)


@torch.no_grad()
def test_a_foundation_teachers_tokens_lie_on_the_students_grid(dinov2):
    teacher, src = Foundation(dinov2), torch.rand(2, 1, 3, 40, 64)
    _, read = read_taps(teacher, src, CALLS["lr"], ["f1", "f4"])
    assert read["f1"].shape == read["f4"].shape == (2, 1, 32, 3, 4)
    src[..., 30:, :16] = 5  # Its own token changes most.
    change = (
        (read_taps(teacher, src, CALLS["lr"], ["f1"])[1]["f1"] - read["f1"]).abs().sum((0, 1, 2))
    )
    assert divmod(change.argmax().item(), 4) == (2, 0)


def test_a_foundation_teacher_is_never_unpickled(dinov2, tmp_path):
    (tmp_path / "config.json").write_bytes((dinov2 / "config.json").read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(
        MattekdError, match=r"not a DINOv2 with config\.json and model\.safetensors"
    ):
        Foundation(tmp_path)
    with pytest.raises(MattekdError, match="is not a folder, and the model hub did not give it"):
        fetch_foundation(str(tmp_path / "nowhere"))


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_comes_from_the_hub():
    teacher = Foundation(fetch_foundation("facebook/dinov2-small"))
    _, read = read_taps(teacher, torch.rand(1, 1, 3, 64, 96), CALLS["lr"], ["f4"])
    assert read["f4"].shape[2:] == (384, 4, 6)


def test_the_taps_command(capsys, dinov2):
    cli.main(["taps", "bimobilenet", "decoder.decode[12]", "--resolution=64"])
    cli.main(["taps", str(dinov2), "f4", "--resolution=64"])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if not row.startswith("tap")] == [
        "decoder.decode2 UpsamplingStage 40 × 16 × 16",
        "decoder.decode1 UpsamplingStage 32 × 32 × 32",
        "f4 32 × 4 × 4",
    ]
