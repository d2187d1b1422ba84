"""The one package that imports DeepSpeed. It holds every workaround; docs/deepspeed.md lists them."""

from mattekd.training.engine.runtime import DEEPSPEED_VERSION, check_config, frozen_engine
from mattekd.training.engine.student import Engine, ParameterGroup

__all__ = ["DEEPSPEED_VERSION", "Engine", "ParameterGroup", "check_config", "frozen_engine"]
