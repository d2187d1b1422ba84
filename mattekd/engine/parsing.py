"""Asking DeepSpeed's own parser what it makes of a JSON's values."""

import copy
from typing import Any

from deepspeed.runtime import config as ds
from pydantic import ValidationError

from mattekd.config.ds_config import Json
from mattekd.engine.runtime import quietly


def objections(config: Json) -> list[tuple[str, str]]:
    """Return what DeepSpeed has against a JSON: where inside a section, if it says, and what."""
    try:
        with quietly():
            ds.DeepSpeedConfig(copy.deepcopy({"train_micro_batch_size_per_gpu": 1} | config))
    except ValidationError as error:
        return [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()]
    except Exception as error:  # Assertions, and whatever a value of the wrong type leads to.
        return [("", " ".join(str(error).split()) or type(error).__name__)]
    return []


def take_monitors(config: Json) -> dict[str, Json]:
    """Remove the monitors' sections, and return those that are on, with their defaults."""
    sections = ds.get_monitor_config(config).model_dump()
    for name in sections:
        config.pop(name, None)
    return {name: options for name, options in sections.items() if options["enabled"]}


def dtype_named(name: Any) -> str | None:
    """Return fp32, fp16, bf16 or int8 for any spelling that DeepSpeed takes."""
    try:
        return ds.DtypeEnum(name).name
    except ValueError:
        return None
