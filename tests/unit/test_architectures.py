"""Variants, widths, and weights files that say what they are."""

import json
import random

import pytest
import torch
from torch import nn

from mattekd import MattekdError
from mattekd.distill.pairs import find_pairs
from mattekd.distill.survey import TappedNetwork
from mattekd.model import Backbone, MattingNetwork, load_network, register_architecture
from mattekd.model.architectures import ARCHITECTURES
from mattekd.model.transforms.batchnorm import BatchNormPolicy, convert_batchnorm
from mattekd.storage.weights import write_weights


@pytest.fixture(autouse=True)
def _nothing_stays_registered():
    before = set(ARCHITECTURES)
    yield
    for name in set(ARCHITECTURES) - before:
        del ARCHITECTURES[name]


def described(**keys):
    stored = {"version": 1, "variant": "mobilenetv3", "widths": {}, "frame_size": None} | keys
    return torch.tensor(list(json.dumps(stored).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("variant", "suffix"),
    [
        ("mobilenetv3", ".pth"),
        ("mobilenetv3_small", ".safetensors"),
        ("resnet50", ".pth"),
        ("bimobilenet_float", ".safetensors"),
        ("timm/test_convnext", ".pth"),  # It has no stride 2, and rounds odd sides down.
    ],
)
@torch.no_grad()
def test_any_widths_run_and_come_back_from_a_file(tmp_path, variant, suffix):
    rng, usual = random.Random(variant), MattingNetwork(variant)
    widths = {layer: 2 * rng.randint(1, 12) for layer in usual.widths}
    network = MattingNetwork(variant, widths=widths, frame_size=192).eval()
    assert network.state_dict().keys() == {"description", *usual.state_dict()}
    write_weights(tmp_path / f"net{suffix}", network.state_dict())

    loaded, src = load_network(tmp_path / f"net{suffix}"), torch.rand(1, 2, 3, 70, 94)
    assert (loaded.variant, loaded.widths, loaded.frame_size) == (variant, widths, 192)
    ours, theirs = (each(src, downsample_ratio=0.5) for each in (network, loaded))
    assert all(map(torch.equal, ours, theirs))
    assert [2 * state.shape[1] for state in ours[2:]] == [widths[f"decode{n}"] for n in "1234"]


def test_a_width_reaches_the_layer_that_it_names():
    widths = {"decode0": 5, "hidden": 7, "refiner": 9, "block4": 24, "block16": 11}
    weights = MattingNetwork(widths=widths).state_dict()
    expected = {
        "decoder.decode0.conv.0": (5, 35),
        "decoder.decode0.conv.3": (7, 5),
        "refiner.conv.0": (9, 15),
        "backbone.features.4.block.0.0": (24, 24),
        "backbone.features.4.block.2.fc1": (24, 24),
        "backbone.features.16.0": (11, 160),
    }
    assert {key: weights[f"{key}.weight"].shape[:2] for key in expected} == expected


def test_a_published_network_is_described_only_while_it_has_a_frame_size():
    network = MattingNetwork(widths={"decode1": 32})
    assert network.frame_size is None
    assert "description" not in network.state_dict()
    network.frame_size = 160
    assert network.half().frame_size == 160
    network.frame_size = None
    assert "description" not in network.state_dict()


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (described(version=3), "has version 3.*Upgrade"),
        (described()[:-3], "description is damaged"),
        (described(variant="mine"), "variant 'mine' is none of .* --plugin"),
        (described(variant="timm/local-dir:/tmp"), "timm has no model"),
        (described(variant="timm/test_vit"), "needs 4, 8 and 16"),
        (described(widths={"decode": 8}), "not 'decode'. Did you mean"),
        (described(widths={"decode1": 7}), "must be even"),
        (described(widths={"hidden": 10**9}), "must be 1 to 4096"),
        (described(frame_size="big"), "frame size is a whole number"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, description, message):
    write_weights(tmp_path / "bad.pth", {"description": description})
    with pytest.raises(MattekdError, match=rf"bad\.pth: .*{message}"):
        load_network(tmp_path / "bad.pth")


def test_a_backbone_with_other_strides_is_refused():
    @register_architecture("flat")
    class Flat(Backbone):
        def forward(self, x):
            return [x]

    with pytest.raises(MattekdError, match=r"Flat returns \[\(1, 3, 64, 64\)\]"):
        MattingNetwork("flat")
    with pytest.raises(MattekdError, match="subclass of Backbone"):
        register_architecture("plain")(nn.Identity)


def test_only_layers_of_equal_width_are_compared_with_no_adapter():
    narrow, wide = (TappedNetwork(MattingNetwork(widths=w)) for w in ({"block2": 8}, {}))
    pairs = find_pairs(["convolutions"], narrow, wide)
    assert [pair.student for pair in pairs if not pair.aligned] == [
        "backbone.features.2.block.0.0",
        "backbone.features.2.block.1.0",
    ]


def test_timms_batchnorm_follows_the_policy_and_keeps_its_activation():
    network, src = MattingNetwork("timm/test_efficientnet").eval(), torch.rand(2, 3, 32, 32)
    expected, keys = network.backbone(src), list(network.state_dict())
    convert_batchnorm(network, BatchNormPolicy(frozen=True))
    torch.testing.assert_close(network.train().backbone(src), expected)
    assert list(network.state_dict()) == keys
