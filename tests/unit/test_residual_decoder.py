"""`bimobilenet_small`: its shortcuts, and the running means that are its memory."""

import pytest
import torch

from mattekd.model import MattingNetwork, load_network
from mattekd.model.blocks.layers import BinaryConv2d
from mattekd.storage.weights import write_weights


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = MattingNetwork("bimobilenet_small").requires_grad_(False)
    network.project_mat.conv.bias[3] = 0.5
    return network.eval()


def test_a_still_picture_never_drifts(network):
    pha = network(torch.rand(1, 1, 3, 40, 52).expand(1, 20, 3, 40, 52))[1][0]
    assert pha.std() > 0
    assert torch.equal(pha, pha[:1].expand_as(pha))


def test_states_stay_between_what_was_seen(network):
    frames, rec, seen = torch.rand(12, 1, 3, 40, 52), [None] * 4, []
    network.decoder.decode1.block.register_forward_hook(lambda *call: seen.append(call[2]))
    for frame in frames:
        _, _, *rec = network(frame, *rec)
        lowest, highest = torch.stack(seen).aminmax(dim=0)
        assert ((lowest - 1e-6 <= rec[0]) & (rec[0] <= highest + 1e-6)).all()
    assert not torch.equal(rec[0], seen[-1])


def test_a_clip_gives_what_its_frames_give_from_zeros(network):
    clips = torch.rand(2, 3, 3, 35, 50, dtype=torch.float64)
    expected, rec = network.double()(clips)[1], [torch.zeros(1, 1, 1, 1)] * 4
    for frames, wanted in zip(clips.unbind(1), expected.unbind(1), strict=True):
        _, pha, *rec = network(frames, *rec)
        torch.testing.assert_close(pha, wanted)


def test_the_picture_reaches_the_features_with_every_binary_convolution_silenced(network):
    for layer in network.modules():
        if isinstance(layer, BinaryConv2d):
            layer.weight.zero_()
    first, second = (network(torch.rand(1, 3, 32, 32))[2:] for _ in range(2))
    assert not any(map(torch.allclose, first, second))


def test_every_weight_learns_from_a_clip(network):
    fgr, pha, *_ = network.train().requires_grad_()(torch.rand(2, 2, 3, 32, 48))
    (fgr.mean() + pha.mean()).backward()
    idle = {name for name, p in network.named_parameters() if p.grad is None or not p.grad.any()}
    assert {name for name in idle if "channel_threshold" not in name} == {
        "project_seg.conv.weight",
        "project_seg.conv.bias",
    }


def test_other_widths_come_back_from_a_file(network, tmp_path):
    widths = {layer: 2 * number for number, layer in enumerate(network.widths, 3)}
    other = MattingNetwork("bimobilenet_small", widths=widths).eval()
    write_weights(tmp_path / "other.pth", other.state_dict())
    states = load_network(tmp_path / "other.pth")(torch.rand(1, 3, 32, 32))[2:]
    assert [state.shape[1] for state in states] == [widths[f"decode{n}"] for n in "1234"]
