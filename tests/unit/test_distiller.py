"""`mattekd.distill.Distiller` on networks that are not ours, in a plain loop."""

import copy
import gc
import random
import runpy
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from mattekd import MattekdError
from mattekd.distill import Distiller
from mattekd.distill.terms.base import TERMS
from mattekd.model import MattingNetwork
from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples/distill_any_network.py"
PICTURES, CLIPS = torch.rand(2, 3, 16, 16), torch.rand(2, 3, 3, 16, 16)


class Odd(nn.Module):
    """Layers that work in place, run twice, run twice on each frame, and return containers."""

    def __init__(self, width):
        super().__init__()
        self.first, self.twice = nn.Conv2d(3, width, 3, 2), nn.Conv2d(width, width, 1)
        self.norm, self.cell = nn.BatchNorm2d(width), nn.Conv2d(width, width, 1)
        self.pair, self.named = nn.Identity(), nn.Identity()

    def forward(self, src):
        x = self.twice(self.twice(self.norm(self.first(src.flatten(0, -4)).relu_())).tanh())
        frames = x.relu_().unflatten(0, (len(src), -1)).unbind(1)
        x = torch.stack([self.cell(self.cell(frame)) for frame in frames], 1)
        return self.named({"size": 3, "out": self.pair((x, "a state"))[0] * 2})


def by_hand(network, src):
    """Return the taps of `Odd` as (N, C, H, W), with no hook."""
    first = network.first(src.flatten(0, -4))
    twice = network.twice(network.twice(network.norm(first.relu())).tanh())
    cell = network.cell(network.cell(twice.relu()))
    return {"first": first, "twice": twice, "cell": cell, "pair": cell, "output": 2 * cell}


def watched(distiller, student, teacher, x):
    with distiller.watching():
        student(x)
        teacher(x)
    return distiller.loss()


def pairs(distiller):
    return [link.pair[:2] for link in distiller.links]


def test_the_example_runs_as_written_and_learns(capsys):
    assert len(EXAMPLE.read_text().splitlines()) <= 15
    ran = runpy.run_path(str(EXAMPLE))
    assert "features.12.0 ← layer4.1.conv2 (adapter)" in capsys.readouterr().out
    assert len(ran["distiller"].links) == 5
    assert ran["distiller"].loss() < 1.5  # Unrelated features have 2.


@pytest.mark.slow
def test_it_needs_neither_deepspeed_nor_the_settings():
    loaded = "{'deepspeed', 'mattekd.config.settings'} & sys.modules.keys()"
    program = f"import sys; from mattekd.distill import Distiller; sys.exit(len({loaded}))"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_it_gives_the_gradients_of_hooks_written_by_hand():
    student, teacher = models.mobilenet_v3_small(dropout=0), models.resnet18().eval()
    partners, x = {"features.1": "layer1", "features.8": "layer3.0.bn1"}, torch.rand(2, 3, 64, 64)
    distiller = Distiller(student, teacher, {"l2": {"taps": [partners], "weight": 3}}, example=x)
    learning = [*student.features[:9].parameters(), *distiller.parameters()]
    found = torch.autograd.grad(watched(distiller, student, teacher, x), learning)

    kept = {}
    for network, paths in ((student, partners), (teacher, partners.values())):
        for path in paths:
            keep = lambda _m, _x, y, path=path: kept.update({path: y.clone()})  # noqa: E731
            network.get_submodule(path).register_forward_hook(keep)
        network(x)
    errors = [
        F.mse_loss(F.conv2d(kept[ours], weight), kept[theirs].detach())
        for (ours, theirs), weight in zip(partners.items(), distiller.parameters(), strict=True)
    ]
    torch.testing.assert_close(found, torch.autograd.grad(3 * sum(errors) / 2, learning))


@pytest.mark.parametrize("src", [PICTURES, CLIPS], ids=["pictures", "clips"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_odd_layers_give_their_own_outputs(src, mode):
    student, teacher = Odd(4).double(), Odd(4).eval()
    terms = {"l2": {"taps": ["first", "twice", "cell", "pair", "output"]}}
    distiller = Distiller(student, teacher, terms, example=src)
    assert not list(distiller.parameters())
    with distiller.watching():
        with mode():
            teacher(src)
        student(src.double())
    distiller.loss().backward()
    ours, theirs = by_hand(student, src.double()), by_hand(teacher, src)
    expected = {f"l2/{tap}": (ours[tap] - theirs[tap]).square().mean() for tap in ours}
    torch.testing.assert_close(distiller.losses, expected, rtol=1e-5, atol=1e-7)
    assert student.first.weight.grad.any()
    assert teacher.first.weight.grad is None


def test_building_it_leaves_no_trace():
    class Restless(Odd):
        def forward(self, src):
            self.norm.running_mean += 1
            self.norm.running_var = self.norm.running_var * 2
            return super().forward(src.sub_(torch.rand(())))

    student, teacher, src = Restless(4), Restless(4), CLIPS.clone()
    student.norm.eval()
    before, state = copy.deepcopy([student, teacher]), torch.get_rng_state()
    distiller = Distiller(student, teacher, example=src)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(src, CLIPS)
    for network, original in zip((student, teacher), before, strict=True):
        torch.testing.assert_close(network.state_dict(), original.state_dict(), rtol=0, atol=0)
        assert [m.training for m in network.modules()] == [m.training for m in original.modules()]
    assert not distiller.state_dict()


def test_nothing_stays_on_the_networks_or_in_memory():
    student, teacher = Odd(4), Odd(6)
    distiller, kept = Distiller(student, teacher, example=CLIPS), []
    distiller.register_forward_pre_hook(lambda _, x: kept.extend(map(weakref.ref, x[0].values())))
    loss = watched(distiller, student, teacher, CLIPS)
    assert distiller.loss() == loss
    loss.backward()
    with pytest.raises(ZeroDivisionError), distiller.watching():
        raise ZeroDivisionError
    gc.collect()
    assert kept
    assert all(reference() is None for reference in kept)
    for module in (*student.modules(), *teacher.modules()):
        assert not module._forward_hooks | module._forward_pre_hooks


@pytest.mark.parametrize("seed", range(20))
def test_unlike_networks_are_paired_at_the_end_of_each_stage(seed):
    rng = random.Random(seed)

    def network(depth):
        layers, ends, width = [], [], 3
        for stage, step in enumerate([0.5] * depth + [2] * (depth - 1)):
            layers.append(nn.Upsample(scale_factor=step))
            for _ in range(rng.randint(1, 3)):
                layers.append(nn.Conv2d(width, width := rng.randint(2, 9), 1))
            ends.append((min(stage, 2 * depth - 2 - stage), str(len(layers) - 1)))
        return nn.Sequential(*layers), ends

    (student, ours), (teacher, theirs) = network(2), network(rng.choice([2, 3]))
    distiller = Distiller(student, teacher, example=PICTURES)
    assert [pair[0] for pair in pairs(distiller)] == [path for _, path in ours]
    levels = {path: level for level, path in theirs}
    assert [levels[pair[1]] for pair in pairs(distiller)] == [0, 1, 0]
    assert len(list(distiller.parameters())) == 3
    watched(distiller, student, teacher, torch.rand(3, 3, 24, 40)).backward()
    assert all(p.grad is not None for p in (*student.parameters(), *distiller.parameters()))


def test_the_branches_of_a_block_do_not_split_a_stage():
    student, teacher = models.shufflenet_v2_x0_5(), models.resnet18()
    distiller = Distiller(student, teacher, example=torch.rand(1, 3, 64, 64))
    expected = ["conv1", *(f"layer{n}.1.conv2" for n in (1, 2, 3, 4))]
    assert sorted(theirs for _, theirs in pairs(distiller)) == expected


def test_a_copy_is_paired_layer_by_layer_and_has_no_loss():
    teacher = Odd(4).eval()
    distiller = Distiller(student := copy.deepcopy(teacher), teacher, example=CLIPS)
    assert pairs(distiller) == [(name, name) for name in ("first", "twice", "cell")]
    assert watched(distiller, student, teacher, CLIPS) == 0


def test_vectors_tokens_and_3d_convolutions_are_taps():
    def video(width):
        layers = nn.Conv3d(3, width, 1), nn.Flatten(2), nn.Linear(2 * 64, width), nn.Flatten()
        return nn.Sequential(*layers, nn.LazyLinear(5))

    student, teacher, src = video(4), video(6), torch.rand(2, 3, 2, 8, 8)
    terms = {"l2": {"taps": ["0", "2", "output"]}}
    distiller = Distiller(student, teacher, terms, example=src)
    assert [tuple(p.shape[:2]) for p in distiller.parameters()] == [(6, 4), (6, 4)]
    watched(distiller, student, teacher, src)
    torch.testing.assert_close(
        distiller.losses["l2/output"], F.mse_loss(student(src), teacher(src))
    )


def test_our_own_networks_and_several_teachers():
    student, src = MattingNetwork("tiny"), torch.rand(1, 2, 3, 32, 32)
    teachers = {"ours": MattingNetwork("tiny_binary").eval(), "odd": Odd(4)}
    terms = {"alpha": {"edge_weight": 1}, "state": {}, "attention": {"teacher": "odd"}}
    distiller = Distiller(student, teachers, terms, example=src)
    with distiller.watching():
        ours, theirs, _ = (network(src) for network in (student, *teachers.values()))
    assert distiller.loss(matte=torch.zeros(1, 2, 1, 32, 32)).isfinite()
    torch.testing.assert_close(distiller.losses["alpha/pha"], F.l1_loss(ours[1], theirs[1]))


class Matting(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.pha = nn.Conv2d(3, 4, 2, 2), nn.Identity()

    def forward(self, src):
        return self.features(src), self.pha(src[:, :1])


@pytest.mark.parametrize(("error", "share"), [(0, 1), (0.1, 0.7), (0.4, 0)])
def test_a_term_teaches_less_near_the_teachers_mistakes(error, share):
    student, teacher, gradients = Matting(), Matting(), []
    matte = PICTURES[:, None, :1].clone()
    matte[0, ..., :4] += error
    for skips in (False, True):
        terms = {"l2": {"taps": ["features"], "skip_mistakes": skips}}
        distiller = Distiller(student, teacher, terms, example=PICTURES)
        with distiller.watching():
            features, _ = student(PICTURES)
            teacher(PICTURES)
        gradients += torch.autograd.grad(distiller.loss(matte=matte), features)
    gradients[0][0, ..., :3] *= share  # Two columns of features, and their neighbour.
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", sorted(TERMS.keys() - {"codebook"}))
def test_with_weighted_places_a_terms_gradient_is_still_that_of_its_loss(kind):
    """Any other would drive a channel's mean and scale without end, if the term ignores those."""
    keys = {"taps": ["features"], "skip_mistakes": True, "edge_weight": 1, "adapter": False}
    distiller = Distiller(Matting(), Matting(), {kind: keys}, example=PICTURES)
    ours, theirs = torch.rand(2, 1, 2, 4, 3, 3, dtype=torch.float64)
    right = torch.zeros(1, 2, 1, 6, 6)
    wrong = F.pad(right[..., 2:], (2, 0), value=0.2)

    def loss(features, their_matte=wrong):
        teachers = {"teacher": {"features": theirs, "pha": their_matte}}
        return distiller({"features": features}, teachers, right, None)[f"{kind}/features"]

    assert 0.4 * loss(ours, right) < loss(ours) < loss(ours, right)
    assert torch.autograd.gradcheck(loss, ours.requires_grad_(), fast_mode=True)


def test_mistakes_cannot_be_skipped_without_the_teachers_matte():
    with pytest.raises(MattekdError, match="skip_mistakes needs the matte"):
        Distiller(Odd(4), Odd(4), {"l2": {"skip_mistakes": True}}, example=PICTURES)


def test_the_adapters_are_made_on_the_students_device():
    distiller = Distiller(Odd(4).to("meta"), Odd(6), example=PICTURES)
    assert {parameter.device.type for parameter in distiller.parameters()} == {"meta"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"example": None}, "give an input of the networks as `example`"),
        ({"example": torch.rand(2, 4, 8, 8)}, "Odd fails on the example"),
        ({"teacher": "resnet50"}, "must each be an nn.Module"),
        ({"teacher": nn.Flatten()}, "the teacher has no convolutions to pair"),
        ({"terms": ["first"]}, "terms must be like"),
        ({"terms": {"l3": {}}}, "kind 'l3' is none of"),
        ({"terms": {"l2": {"taps": ["frist"]}}}, "no tap 'frist'. Did you mean 'first'"),
        ({"terms": {"l2": {"teacher": "big"}}}, "the teachers are teacher, not 'big'"),
        ({"terms": {"l2": {"passes": "lr"}}}, "`passes` are the trainer's"),
        ({"terms": {"temporal": {"taps": ["cell"]}}}, "of 2 or more frames"),
    ],
)
def test_what_cannot_work_is_named(given, message):
    given = {"student": Odd(4), "teacher": Odd(6), "example": PICTURES} | given
    with pytest.raises(MattekdError, match=message):
        watched(Distiller(**given), given["student"], given["teacher"], PICTURES)


def test_a_loss_with_no_watching_is_an_error():
    with pytest.raises(MattekdError, match=r"inside `with distiller\.watching\(\):`"):
        Distiller(Odd(4), Odd(6), example=PICTURES).loss()
