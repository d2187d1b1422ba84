"""Reading a DeepSpeed JSON, and the settings that it gives. Importing this needs no torch."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from mattekd.config.recipes import locate, read_text
from mattekd.config.settings import spread_lr
from mattekd.config.values import JsonPath
from mattekd.errors import MattekdError

Json = dict[str, Any]

PEAK_KEYS = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
}
"""The parameter of each scheduler that takes the place of the optimizer's rate."""
_DEFAULT_PEAKS = {"WarmupDecayLR": 1e-3, "LRRangeTest": 1e-3}
COMPRESSED_OPTIMIZERS = {"onebitadam": "adam", "zerooneadam": "adam", "onebitlamb": "lamb"}
"""DeepSpeed has dropped these, which saved traffic between the ranks."""


@dataclass(frozen=True)
class EngineConfig:
    """What to hand to DeepSpeed, and the sections that the trainer carries out itself."""

    json: Json
    optimizer: str | None = None
    optimizer_options: Json = field(default_factory=dict)
    scheduler: Json = field(default_factory=dict)
    """The section of that name, with its "auto" values still open."""
    monitors: dict[str, Json] = field(default_factory=dict, repr=False)
    """The options of each one that is on. They may hold an API key, so they are never logged."""

    @property
    def batch_size(self) -> int:
        return self.json["train_micro_batch_size_per_gpu"]

    @property
    def accumulation(self) -> int:
        return self.json["gradient_accumulation_steps"]

    @property
    def zero_stage(self) -> int:
        return self.json["zero_optimization"]["stage"]

    @property
    def precision(self) -> str:
        """fp32, fp16 or bf16; or, with fp32 weights, autocast fp16 or autocast bf16."""
        if value_at(self.json, "torch_autocast.enabled"):
            return f"autocast {self.json['torch_autocast']['dtype']}"
        return next(
            (name for name in ("fp16", "bf16") if value_at(self.json, f"{name}.enabled")), "fp32"
        )

    def __str__(self) -> str:
        clipping = self.json["gradient_clipping"]
        clips = f"clipping at {clipping}" if clipping else "no clipping"
        return f"{self.precision}, ZeRO {self.zero_stage}, {clips}"


def content_of(path: JsonPath) -> Json:
    """Return a copy of a file's content, without the keys that are comments or null."""
    if path.content is None:
        path.content = _read(path)
    return copy.deepcopy(path.content)


def _read(path: Path) -> Json:
    def as_dict(pairs: list[tuple[str, Any]]) -> Json:
        pairs = [(k, v) for k, v in pairs if not k.startswith(("_", "#", "//", "$"))]
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise MattekdError(f'{path}: "{key}" is given twice.')
        return {key: value for key, value in pairs if value is not None}

    text = read_text(locate(path))
    try:
        # As DeepSpeed reads it: comments and trailing commas are allowed.
        config = hjson.loads(text, object_pairs_hook=as_dict)
    except hjson.HjsonDecodeError as error:
        raise MattekdError(
            f"{path}, line {error.lineno} is not valid JSON: {error.msg}."
        ) from error
    except (RecursionError, OverflowError, IndexError) as error:
        raise MattekdError(f"{path} is not valid JSON.") from error
    if not isinstance(config, dict) or "{" not in text:
        raise MattekdError(f"{path} must hold a JSON object.")
    return config


def settings_in(path: JsonPath) -> dict[str, Any]:
    """Return the settings that a JSON gives. Its wrong values are reported later, all at once."""
    config = content_of(path)
    rate = scheduler_peak(config.get("scheduler")) or optimizer_rate(config.get("optimizer"))
    settings = spread_lr({"lr": rate}) if rate else {}
    # The JSON's AdamW is Adam with decoupled decay: unlike --optimizer adamw, it has none unasked.
    if (name := optimizer_named(config.get("optimizer"))) not in (None, "adam", "adamw"):
        settings["optimizer"] = name
    return settings


def optimizer_named(section: Any) -> str | None:
    name = value_at(section, "type")
    if not isinstance(name, str) or not name.strip():
        return None
    return COMPRESSED_OPTIMIZERS.get(name.lower(), name.lower())


def optimizer_rate(section: Any) -> float | None:
    rates = (value_at(section, f"params.{key}") for key in ("adam_lr", "lr"))
    return next(filter(is_amount, rates), None)


def scheduler_peak(section: Any) -> float | None:
    """Return the rate that a scheduler sets, or None if it takes the optimizer's."""
    name = str(value_at(section, "type"))
    peak = value_at(section, f"params.{PEAK_KEYS.get(name)}") or _DEFAULT_PEAKS.get(name)
    return peak if is_amount(peak) else None


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 10**9


def value_at(config: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
