"""Narrowing a MobileNetV3's gates, which hold 40 % of its weights, and dropping its blocks."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.model.architectures.base import set_widths
from mattekd.model.network import MattingNetwork
from mattekd.model.transforms.least_squares import choose_channels

_WINDOWS = (1, 2, 3)
"""A gate sees one vector a frame, which is too few to fit to. So it also gets the frame's parts."""
_RIDGE = 1e-3


@torch.no_grad()
def narrowed(network: MattingNetwork, widths: Mapping[str, int], frames: Tensor) -> MattingNetwork:
    """Return a copy with the `gates` of these widths, and without their blocks of width 0."""
    chosen = {layer: width for layer, width in widths.items() if layer == "gates" or not width}
    if chosen.items() <= network.widths.items():
        return network
    network = copy.deepcopy(network)
    network.widths, features = network.widths | chosen, network.get_submodule("backbone.features")
    for layer in chosen.keys() - {"gates"}:
        features.add_module(layer.removeprefix("block"), nn.Identity())
    if "gates" in chosen:
        gates = [each for each in features.modules() if hasattr(each, "fc1")]
        hooks = [
            each.register_forward_pre_hook(partial(_narrow, chosen["gates"])) for each in gates
        ]
        network.backbone(frames)
        for hook in hooks:
            hook.remove()
    network.frame_size = network.frame_size  # It writes the description anew.
    return network


def _narrow(count: int, gate: Any, inputs: tuple[Tensor]) -> None:
    """Keep the hidden units that explain the most, and refit the layer that reads them."""
    if gate.fc1.out_channels <= count:
        return
    means = torch.cat([F.adaptive_avg_pool2d(inputs[0], n).flatten(2) for n in _WINDOWS], dim=2)
    hidden = gate.activation(gate.fc1(means[..., None])).movedim(1, -1).flatten(0, 2).double()
    mean, covariance = hidden.mean(0), hidden.T.cov()
    first, second = (copy.deepcopy(layer) for layer in (gate.fc1, gate.fc2))
    kept = choose_channels(covariance, second.weight, count, 1)
    among_kept = covariance[kept][:, kept]
    ridge = (_RIDGE * among_kept.diagonal().mean() + 1e-12) * torch.eye(count)
    weight = second.weight.flatten(1).double()
    # The ridge pulls towards the kept units' own weights.
    wanted = weight @ covariance[:, kept] + weight[:, kept] @ ridge.double()
    fitted = torch.linalg.solve(among_kept + ridge, wanted, left=False)
    set_widths(gate.fc1, outputs=count)
    set_widths(gate.fc2, inputs=count)
    gate.fc1.load_state_dict({key: value[kept] for key, value in first.state_dict().items()})
    bias = second.bias + weight @ mean - fitted @ mean[kept]
    gate.fc2.load_state_dict({"weight": fitted[..., None, None], "bias": bias})
