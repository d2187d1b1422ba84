"""Activation checkpointing."""

from contextlib import nullcontext
from functools import partial

from torch.utils.checkpoint import checkpoint

from mattekd.model import MattingNetwork
from mattekd.model.transforms.batchnorm import BatchNormPolicy


def recompute_blocks(network: MattingNetwork, policy: BatchNormPolicy) -> None:
    """Keep only each block's input for the backward pass, which runs the block again."""
    for block in network.blocks():
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,  # The re-entrant kind would leave the backbone untrained.
            context_fn=lambda: (nullcontext(), policy.repeating()),
        )
