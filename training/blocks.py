"""Other ways to run a network's blocks: twice, to save memory, or compiled."""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.fx.experimental import _config as shapes
from torch.utils.checkpoint import checkpoint

from mattekd.model import MattingNetwork
from mattekd.training.batchnorm import BatchNormPolicy


def recompute_blocks(network: MattingNetwork, policy: BatchNormPolicy) -> None:
    """Keep only each block's input for the backward pass, which runs the block again."""
    for block in (*network.backbone.blocks(), *network.decoder.children(), network.refiner):
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,  # The re-entrant kind would leave the backbone untrained.
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), policy.repeating()),
        )


def compile_blocks(network: MattingNetwork, taps: Collection[str]) -> None:
    """Compile each block once for all crops. One with a tap inside is left, or its hook would be.

    The GRUs are left too, since a loop over frames would be unrolled for each clip length.
    """
    # The blocks share their code, and each set of widths counts as a recompilation.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
    shapes.use_duck_shape = False  # Or a height that happens to equal a width is tied to it.
    paths = {module: path for path, module in network.named_modules()}
    stages = (child for stage in network.decoder.children() for child in stage.children())
    for block in (*network.backbone.blocks(), *(s for s in stages if isinstance(s, nn.Sequential))):
        if not any(tap.startswith(f"{paths[block]}.") for tap in taps):
            block.forward = torch.compile(partial(type(block).forward, block), dynamic=True)
