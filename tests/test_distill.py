import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

from mattekd import MattekdError
from mattekd.distill.hooks import as_clips, collect
from mattekd.distill.loss import LayerLoss
from mattekd.distill.pairs import Pair, find_pairs
from mattekd.distill.teacher import Teacher
from mattekd.model import MattingNetwork, load_network
from mattekd.model.layers import BinaryConv2d
from mattekd.model.parts import Mode
from mattekd.training.student import Student
from mattekd.training.validation import validate
from tests.jobs import iterate
from tests.parity import VARIANTS

CALLS = [(1, False), (0.5, False), (1, True)]


@pytest.fixture(scope="module")
def networks():
    return {variant: MattingNetwork(variant) for variant in VARIANTS}


def layer_losses(network, teacher, src, call=(1, False)):
    layer_loss = LayerLoss(find_pairs(network, teacher))
    paths = [pair.teacher for pair in layer_loss.pairs_in(Mode.of(*call))]
    return Student(network, layer_loss)(src, *call, Teacher(teacher)(src, *call, paths))[1]


@pytest.mark.parametrize(("student", "teacher"), list(itertools.product(VARIANTS, repeat=2)))
@torch.no_grad()
def test_any_two_variants_pair_up_and_fire(networks, student, teacher):
    ours, theirs = networks[student], networks[teacher]
    fired = set()
    for call in CALLS:
        losses = layer_losses(ours, theirs, torch.rand(1, 2, 3, 40, 34), call)
        assert torch.stack(list(losses.values())).isfinite().all()
        fired |= losses.keys()
    assert fired == {pair.student for pair in find_pairs(ours, theirs)}
    convolutions = sum(isinstance(module, nn.Conv2d) for module in ours.modules())
    assert len(fired) == (convolutions if student == teacher else 21)


def test_binary_convolutions_are_among_the_pairs(networks):
    def binary_pairs(teacher):
        student = networks["bimobilenet"]
        pairs = find_pairs(student, networks[teacher])
        return sum(isinstance(student.get_submodule(p.student), BinaryConv2d) for p in pairs)

    everything = sum(isinstance(m, BinaryConv2d) for m in networks["bimobilenet"].modules())
    assert binary_pairs("bimobilenet") == everything >= 73
    assert binary_pairs("mobilenetv3") == 18


def test_a_teacher_with_the_fast_filter_has_no_refiner_pairs(networks):
    teacher = MattingNetwork("mobilenetv3", "fast_guided_filter")
    for student in networks.values():
        assert not [p for p in find_pairs(student, teacher) if p.student.startswith("refiner")]


def test_the_distillation_loss_alone_gives_the_student_a_gradient(teacher):
    student, frozen = MattingNetwork("bimobilenet"), load_network(teacher)
    losses = layer_losses(student, frozen, torch.rand(1, 2, 3, 64, 64))
    sum(losses.values()).backward()
    for path in losses:
        assert student.get_submodule(path).weight.grad.abs().sum() > 0, path
    assert all(parameter.grad is None for parameter in frozen.parameters())


@torch.no_grad()
def test_a_copy_of_the_teacher_has_no_loss(teacher):
    losses = layer_losses(load_network(teacher), load_network(teacher), torch.rand(2, 2, 3, 32, 32))
    assert max(losses.values()) == 0


@pytest.mark.parametrize("shape", [(1, 1, 3, 64, 64), (2, 5, 3, 64, 64), (1, 2, 3, 192, 128)])
@pytest.mark.parametrize("variant", ["bimobilenet", "mobilenetv3"])  # 18 pairs, and about 80.
@torch.no_grad()
def test_the_size_of_the_loss_does_not_depend_on_shape_or_pairs(teacher, variant, shape):
    losses = layer_losses(MattingNetwork(variant), load_network(teacher), torch.rand(shape))
    assert torch.stack(list(losses.values())).mean() == pytest.approx(2, abs=0.2)


def test_the_loss_is_two_times_one_minus_the_correlation():
    ours, theirs = torch.randn(2, 2 * 3, 4, 5, 5)
    theirs = 7 * (theirs + ours) + 3
    loss = LayerLoss([Pair("aspp", "aspp", 4, 4, adapted=False)])
    measured = loss({"aspp": [ours]}, {"aspp": [theirs]}, Mode.MATTING, clips=2)["aspp"]
    correlations = [
        torch.corrcoef(torch.stack([x[first : first + 3, c].flatten() for x in (ours, theirs)]))[
            0, 1
        ]
        for first in (0, 3)
        for c in range(4)
    ]
    assert measured.item() == pytest.approx(2 * (1 - sum(correlations).item() / 8), rel=1e-4)


def test_hooks_see_outputs_from_before_an_in_place_operation():
    layers, x = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU(inplace=True)), torch.randn(2, 1, 3, 3)
    with collect(layers, ["0"]) as outputs:
        layers(x)
    assert torch.equal(*outputs["0"], layers[0](x))
    assert len(outputs["0"]) == 1


def test_repeated_calls_and_folded_frames_give_the_same_clips():
    clips = torch.randn(2, 3, 4, 5, 5)
    assert torch.equal(*as_clips(list(clips.unbind(1)), 2), clips)
    assert torch.equal(*as_clips([clips.flatten(0, 1)], 2), clips)


def test_nothing_is_held_between_passes_or_during_validation(make_job, distilling):
    job = make_job(disable_validation=False, **distilling)
    made, student = [], job.learner.student
    hook = student.layer_loss.register_forward_pre_hook(
        lambda _module, inputs: made.extend(
            weakref.ref(x) for outputs in inputs[:2] for calls in outputs.values() for x in calls
        )
    )
    iterate(job, 1)
    count = len(made)
    validate(job, interrupted=lambda: False)
    hook.remove()
    gc.collect()
    assert len(made) == count > 0
    assert not any(reference() is not None for reference in made)
    networks = student.network, job.learner.teacher.module.network
    assert not any(module._forward_hooks for network in networks for module in network.modules())


def test_no_pair_is_an_error():
    with pytest.raises(MattekdError, match="No convolution"):
        LayerLoss([])


def test_a_pair_that_does_not_fire_is_an_error(networks):
    network, src = networks["mobilenetv3"], torch.rand(1, 2, 3, 32, 32)
    layer_loss = LayerLoss([Pair("project_mat.conv", "project_seg.conv", 4, 1, adapted=True)])
    targets = Teacher(network)(src, 1, False, ["project_seg.conv"])
    with pytest.raises(MattekdError, match=r"teacher's side of project_mat\.conv .* did not run"):
        Student(network, layer_loss)(src, 1, False, targets)
