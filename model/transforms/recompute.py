"""Activation checkpointing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mattekd.model.network import Network
from mattekd.model.transforms.buffers import Place, buffers_of


def recompute_blocks(network: Network) -> None:
    """Keep only each block's input for the backward pass, which runs the block again."""
    for block in network.blocks():
        block.forward = partial(
            checkpoint,
            block.forward,
            use_reentrant=False,  # The re-entrant kind would leave the backbone untrained.
            context_fn=partial(_contexts, block),
        )


def _contexts(block: nn.Module) -> tuple[AbstractContextManager, AbstractContextManager]:
    """The second run gets copies of the buffers that the first one found, so it only repeats it."""
    found = buffers_of(block.modules())
    return nullcontext(), _using({place: buffer.clone() for place, buffer in found.items()})


@contextmanager
def _using(buffers: dict[Place, Tensor]) -> Iterator[None]:
    def swap() -> None:
        for (layer, name), other in buffers.items():
            buffers[layer, name], layer._buffers[name] = layer.get_buffer(name), other

    swap()
    try:
        yield
    finally:
        swap()
