"""Asking the installed DeepSpeed which keys its JSON has, and what it makes of their values."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, get_args

from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.runtime import config as ds
from deepspeed.utils.config import DeepSpeedThroughputTimerConfig
from pydantic import BaseModel, ValidationError

from mattekd.training.engine.runtime import quietly

REMOVED_KEYS: list[str] = [
    *ds._REMOVED_TOP_LEVEL_CONFIG_KEYS,
    *(f"zero_optimization.{key}" for key in ds._REMOVED_ZERO_CONFIG_KEYS),
]
"""Features of earlier releases, whose very keys DeepSpeed now refuses."""

_A_BATCH = {"train_micro_batch_size_per_gpu": 1}
# Where a `DeepSpeedConfig` keeps the pydantic model of a section.
_MODELS = {
    "fp16": "float16_config",
    "bf16": "bfloat16_config",
    "zero_optimization": "zero_config",
    "compile": "compile_config",
    "hybrid_engine": "hybrid_engine",
    "quantization": "quantization_config",
    "tensor_parallel": "tensor_parallel_config",
}


class Keys(dict[str, Any]):
    """A section's keys. Each has `Keys` of its own, a default that shows its type, or None."""


class OnlyKeys(Keys):
    """Those of a section that may have no others."""


class _Spy(dict[str, Any]):
    """A section that notes what is looked up in it. Older sections have no other schema."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self.asked = Keys()

    def __contains__(self, key: object) -> bool:
        self.asked.setdefault(str(key), None)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked[key] = default
        return super().get(key, default)

    def keys(self) -> Any:
        return self


@cache
def known_keys() -> Keys:
    with quietly():
        parsed = ds.DeepSpeedConfig(top := _Spy(_A_BATCH))
        keys = top.asked
        for key in keys:
            section = _Spy({})
            with suppress(Exception):  # The key holds no section.
                ds.DeepSpeedConfig(_A_BATCH | {key: section})
            keys[key] = section.asked or keys[key]
    keys |= {key: _keys_of(type(getattr(parsed, name))) for key, name in _MODELS.items()}
    keys |= _keys_of(type(parsed.monitor_config))
    keys["comms_logger"] = _keys_of(CommsLoggerConfig)
    keys["timers"] = Keys(throughput=_keys_of(DeepSpeedThroughputTimerConfig))
    keys["torch_autocast"] = OnlyKeys(keys["torch_autocast"])
    keys["zero_optimization"] |= dict.fromkeys(ds._REMOVED_ZERO_CONFIG_KEYS)
    # `initialize` reads the first two, and the default of the third belies its type.
    keys |= dict.fromkeys(("sequence_parallel_size", "data_parallel_size", "datastates_ckpt"))
    return keys


def _keys_of(model: type[BaseModel]) -> OnlyKeys:
    keys = OnlyKeys()
    for name, field in model.model_fields.items():
        kinds = (k for k in (field.annotation, *get_args(field.annotation)) if isinstance(k, type))
        inner = next((_keys_of(kind) for kind in kinds if issubclass(kind, BaseModel)), None)
        keys |= dict.fromkeys((name, field.alias or name), inner)
    return keys


def objections(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return what DeepSpeed has against a JSON: where inside a section, if it says, and what."""
    try:
        with quietly():
            ds.DeepSpeedConfig(copy.deepcopy(_A_BATCH | dict(config)))
    except ValidationError as error:
        return [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    except Exception as error:  # Assertions, and whatever a value of the wrong type leads to.
        return [("", " ".join(str(error).split()) or type(error).__name__)]
    return []


def take_monitors(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove the monitors' sections, and return those that are on, with their defaults."""
    parsed = ds.get_monitor_config(config)
    sections = {name: dict(getattr(parsed, name)) for name in type(parsed).model_fields}
    for name in sections:
        config.pop(name, None)
    return {name: options for name, options in sections.items() if options["enabled"]}


def dtype_named(name: Any) -> str | None:
    """Return fp32, fp16, bf16 or int8 for any spelling that DeepSpeed takes."""
    try:
        return ds.DtypeEnum(name).name
    except ValueError:
        return None
