"""Starting DeepSpeed on a process group that already exists."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.utils import groups

from mattekd.config.ds_config import EngineConfig
from mattekd.errors import MattekdError
from mattekd.optimizers import OPTIMIZERS

DEEPSPEED_VERSION: str = deepspeed.__version__

# DeepSpeed's own calls, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

# `check_config` rules on that. DeepSpeed would also take seconds to load torch's compiler for it.
deepspeed.runtime.engine.is_zero_supported_optimizer = lambda _optimizer: True

if get_accelerator().device_name() == "cpu":
    # It would spend a minute compiling this op, which training never uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses fp16 on most CPUs, though torch's half arithmetic runs on all of them.
    get_accelerator().is_fp16_supported = lambda: True


def check_config(config: EngineConfig, source: Path | None) -> None:
    """Have DeepSpeed and the optimiser check their settings, before anything slow is done."""
    deepspeed.init_distributed(get_accelerator().communication_backend_name(), verbose=False)
    try:
        DeepSpeedConfig(copy.deepcopy(config.json))
    except Exception as error:  # Assertions, pydantic's errors and DeepSpeed's own.
        raise MattekdError(f"{source}: {_explain(error)}") from error
    if config.precision.endswith("bf16") and not get_accelerator().is_bf16_supported():
        raise MattekdError(f"{source}: this GPU has no bf16. Use fp16.")
    if config.optimizer is None:
        return
    spec, choice = OPTIMIZERS[config.optimizer], f"--optimizer {config.optimizer}"
    if config.zero_stage > 0 and not spec.works_on_shards:
        raise MattekdError(
            f"{choice} needs whole parameters, and ZeRO stage {config.zero_stage} cuts them up. "
            f"Set the stage to 0 in {source}."
        )
    try:
        spec.try_out(config.optimizer_options)
    except Exception as error:  # Also a plugin's.
        where = f"{source}: " if source else ""
        raise MattekdError(f"{where}{choice}: {_explain(error)}") from error


def initialize(
    module: nn.Module, config: EngineConfig, optimizer: torch.optim.Optimizer | None
) -> Any:
    engine, *_ = deepspeed.initialize(
        model=module, optimizer=optimizer, config=copy.deepcopy(config.json)
    )
    return engine


def frozen_engine(module: nn.Module, config: EngineConfig) -> Any:
    """Wrap a module that is not trained. The result is called as the module is."""
    return initialize(module.eval(), config, None)


@torch.no_grad()
def overwrite(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Set the tensors that an engine's module computes with, and not its masters. A collective."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    with deepspeed.zero.GatheredParameters([tensors[name] for name in values], modifier_rank=0):
        for name, value in values.items():
            tensors[name].copy_(value)


@contextmanager
def own_process_groups() -> Iterator[None]:
    """Keep DeepSpeed from carrying its copy of the world's group into or out of the block."""
    before, groups._WORLD_GROUP = groups._WORLD_GROUP, None
    try:
        yield
    finally:
        groups._WORLD_GROUP = before


def _explain(error: Exception) -> str:
    if hasattr(error, "errors"):
        problems = (f'"{".".join(map(str, e["loc"]))}": {e["msg"]}.' for e in error.errors())
        return " ".join(problems)
    return " ".join(str(error).split()) or type(error).__name__
