"""Starting DeepSpeed on a process group that already exists."""

import copy
import os
import warnings
from typing import Any

import torch
from torch import nn

if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig

from mattekd.config.ds_config import EngineConfig
from mattekd.errors import MattekdError
from mattekd.training.engine.optimizers import OptimizerSpec

DEEPSPEED_VERSION: str = deepspeed.__version__

# DeepSpeed's own calls, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

if get_accelerator().device_name() == "cpu":
    # It would spend a minute compiling this op, which training never uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It refuses fp16 on most CPUs, though torch's half arithmetic runs on all of them.
    get_accelerator().is_fp16_supported = lambda: True


def check_config(config: EngineConfig, source: object, spec: OptimizerSpec | None = None) -> None:
    """Have DeepSpeed and the optimiser check their settings, before anything slow is done."""
    deepspeed.init_distributed(get_accelerator().communication_backend_name(), verbose=False)
    try:
        DeepSpeedConfig(copy.deepcopy(config.json))
        if spec is not None:
            spec.build([torch.zeros(1, 1)], **config.adam)
    except Exception as error:  # Assertions, pydantic's errors and DeepSpeed's own.
        raise MattekdError(f"{source}: {_explain(error)}") from error
    if spec is not None and config.zero_stage > 0 and not spec.works_on_shards:
        raise MattekdError(f"{source}: this optimiser needs whole parameters. Use ZeRO stage 0.")
    if config.precision.endswith("bf16") and not get_accelerator().is_bf16_supported():
        raise MattekdError(f"{source}: this GPU has no bf16. Use fp16.")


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


def _explain(error: Exception) -> str:
    if hasattr(error, "errors"):
        problems = (f'"{".".join(map(str, e["loc"]))}": {e["msg"]}.' for e in error.errors())
        return " ".join(problems)
    return " ".join(str(error).split()) or type(error).__name__
