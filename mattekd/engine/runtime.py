"""Starting DeepSpeed on a process group that already exists."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

if not torch.cuda.device_count():  # It also counts the GPUs that the driver cannot run.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import groups

from mattekd.config.ds_config import EngineConfig
from mattekd.errors import MattekdError

DEEPSPEED_VERSION: str = deepspeed.__version__
TESTED_RELEASES = ("0.20.4",)
"""Those whose step batching.py was found to equal."""


def override(owner: Any, **values: Any) -> None:
    """Assign to names of DeepSpeed's. Plain assignment would not notice that one was renamed."""
    for name, value in values.items():
        if not hasattr(owner, name):
            raise MattekdError(
                f"DeepSpeed {DEEPSPEED_VERSION} has no '{name}', which mattekd needs to replace. "
                f"Run: pip install deepspeed=={TESTED_RELEASES[-1]}"
            )
        setattr(owner, name, value)


# DeepSpeed's own calls, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

# `OptimizerSpec` rules on that. DeepSpeed would also take seconds to load torch's compiler for it.
override(deepspeed.runtime.engine, is_zero_supported_optimizer=lambda _optimizer: True)

if get_accelerator().device_name() == "cpu":
    # It would spend a minute compiling this op, which training never uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses fp16 on most CPUs, though torch's half arithmetic runs on all of them.
    override(get_accelerator(), is_fp16_supported=lambda: True)


def has_bf16() -> bool:
    return get_accelerator().is_bf16_supported()


@contextmanager
def quietly() -> Iterator[None]:
    """Silence DeepSpeed while it is only asked something, and would repeat its warnings."""
    logger = deepspeed.utils.logger
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def initialize(
    module: nn.Module, config: EngineConfig, optimizer: torch.optim.Optimizer | None
) -> Any:
    deepspeed.init_distributed(get_accelerator().communication_backend_name(), verbose=False)
    json = copy.deepcopy(config.json)
    # This timer waits for the GPU twice in each step, and only `steps_per_print` shows it.
    json.setdefault("timers", {"throughput": {"enabled": "steps_per_print" in json}})
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=json)
    if optimizer is not None and config.zero_stage:
        override(engine.optimizer, optimizer=optimizer)  # ZeRO swaps an Adagrad for a new one.
    return engine


def frozen_engine(module: nn.Module, config: EngineConfig) -> Any:
    """Wrap a module that is not trained. The result is called as the module is."""
    return initialize(module.eval(), config, None)


@torch.no_grad()
def overwrite(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set the tensors that an engine's module computes with, and not its masters. A collective."""
    tensors = module.state_dict(keep_vars=True)
    with deepspeed.zero.GatheredParameters([tensors[name] for name in values], modifier_rank=0):
        for name, value in values.items():
            tensors[name].copy_(value)


@contextmanager
def own_process_groups() -> Iterator[None]:
    """Keep DeepSpeed from carrying its copy of the world's group into or out of the block."""
    before = getattr(groups, "_WORLD_GROUP", None)
    override(groups, _WORLD_GROUP=None)
    try:
        yield
    finally:
        groups._WORLD_GROUP = before
