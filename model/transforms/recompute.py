"""Activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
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
    return nullcontext(), _AsFound(block)


class _AsFound:
    """Each later run gets copies of the buffers that the first one found, so it only repeats it."""

    def __init__(self, block: nn.Module) -> None:
        self._found = {place: each.clone() for place, each in buffers_of(block.modules()).items()}

    def __enter__(self) -> None:
        self._live = {(layer, name): layer.get_buffer(name) for layer, name in self._found}
        _install({place: buffer.clone() for place, buffer in self._found.items()})

    def __exit__(self, *_: object) -> None:
        _install(self._live)


def _install(buffers: dict[Place, Tensor]) -> None:
    for (layer, name), buffer in buffers.items():
        layer._buffers[name] = buffer
