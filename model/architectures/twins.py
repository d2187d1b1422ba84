"""The twins of a binary network: the same layers, with float weights or activations."""

import torch
from torch import nn

from mattekd.model.blocks.layers import BinaryConv2d, Sign


def make_twin(network: nn.Module, weight_bits: int, activation_bits: int) -> None:
    # The one key that tells a twin's file from a binary network's.
    network.register_buffer("bits", torch.tensor([weight_bits, activation_bits]))
    for module in network.modules():
        if isinstance(module, BinaryConv2d):
            module.binary = weight_bits == 1
        elif isinstance(module, Sign):
            module.binary = activation_bits == 1
