"""The optimisers that the engine can step, and what it must know of each to save its state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from mattekd.registry import Registry


@dataclass(frozen=True)
class OptimizerSpec:
    build: Callable[..., torch.optim.Optimizer]
    """Takes the parameter groups, and the options as keywords."""
    state_keys: tuple[str, ...]
    """Its state that has a parameter's shape. It starts as zeros."""
    counter_keys: tuple[str, ...] = ()
    """Its state that is one number for each parameter. It starts at 0."""
    works_on_shards: bool = True
    """Whether it treats each value alone, so that ZeRO may flatten and cut the parameters."""


OPTIMIZERS = Registry[OptimizerSpec]("optimiser")
OPTIMIZERS["adam"] = OptimizerSpec(
    partial(torch.optim.Adam, fused=True), ("exp_avg", "exp_avg_sq"), ("step",)
)
