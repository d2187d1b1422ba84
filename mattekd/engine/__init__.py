"""The one package that imports DeepSpeed. It holds the workarounds of docs/deepspeed.md."""

from mattekd.engine.runtime import (
    DEEPSPEED_VERSION,
    frozen_engine,
    own_process_groups,
)
from mattekd.engine.trainable import Engine, ParameterGroup

__all__ = [
    "DEEPSPEED_VERSION",
    "Engine",
    "ParameterGroup",
    "frozen_engine",
    "own_process_groups",
]
