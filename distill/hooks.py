"""Collecting the outputs of a network's layers."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

Outputs = dict[str, list[Tensor]]
"""For each module path, the output of each of its calls."""


@contextmanager
def collect(network: nn.Module, paths: Iterable[str]) -> Iterator[Outputs]:
    """Hook these modules for the length of the block; outside it, nothing is held."""
    outputs: Outputs = {path: [] for path in paths}
    with ExitStack() as hooks:
        for path, calls in outputs.items():
            module = network.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(_keep, calls)))
        yield outputs


def as_clips(calls: list[Tensor], clips: int) -> list[Tensor]:
    """Join a module's calls into (B, T, C, H, W), one tensor for each size that it ran at.

    Most layers run once on (B·T, C, H, W); a GRU's run T times on (B, C, H, W).
    """
    by_size: dict[torch.Size, list[Tensor]] = {}
    for output in calls:
        by_size.setdefault(output.shape[1:], []).append(output.unflatten(0, (clips, -1)))
    return [same[0] if len(same) == 1 else torch.cat(same, dim=1) for same in by_size.values()]


def _keep(calls: list[Tensor], _module: nn.Module, _inputs: object, output: Tensor) -> None:
    calls.append(output.clone())  # The next layer may work in place.
