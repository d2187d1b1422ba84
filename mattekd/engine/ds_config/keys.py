"""Which keys of a JSON are misspelt, which change nothing, and which cannot be served."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field

from mattekd.config.ds_config import Json, value_at
from mattekd.config.values import Amount, Count, Positive, Whole, convert
from mattekd.engine.ds_config.findings import Findings

PRECISIONS = ("fp16", "bf16", "torch_autocast")
BATCH_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
KEYS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())

_SECTIONS = KEYS["closed"] | KEYS["open"]
_REFUSED = {key: reason for reason, keys in KEYS["refused"].items() for key in keys}
_SWITCHES = [f"{name}.enabled" for name in (*PRECISIONS, "amp")]
# The values that DeepSpeed leaves unchecked, or that are needed before it sees them.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(BATCH_KEYS, Count),
    **dict.fromkeys(_SWITCHES, bool | Literal["auto"]),
    **dict.fromkeys(("prescale_gradients", "wall_clock_breakdown", "flops_profiler.enabled"), bool),
    "gradient_clipping": Amount | Whole,
    "gradient_predivide_factor": Positive,
    "steps_per_print": Annotated[float, Field(ge=1)],
    "zero_optimization.stage": Annotated[int, Field(ge=0, le=3)],
}


def sift(config: Json, findings: Findings) -> None:
    """Leave only the keys that do something here. Any "auto" but a precision's is left out."""
    _modernise(config)
    _sift_section(config, "", KEYS["used"] + KEYS["unused"], findings)
    config.setdefault("zero_optimization", {}).setdefault("stage", 0)
    for key, reason in _REFUSED.items():
        outer, _, inner = key.rpartition(".")
        section = value_at(config, outer) if outer else config
        if isinstance(section, dict) and _is_on(key, section.pop(inner, None)):
            findings.problems.append(f'remove "{key}". {reason}')
    for key in KEYS["unused"]:
        if config.pop(key, None):
            hint = " Use --activation-checkpointing." if key == "activation_checkpointing" else ""
            findings.notices.append(f'"{key}" changes nothing here.{hint}')


def drop_unknown(
    section: Json, where: str, known: Collection[str], findings: Findings, closed: bool = True
) -> None:
    """An unknown key is an error if it is misspelt, or if the section is `closed` to others."""
    for key in [key for key in section if key not in known]:
        del section[key]
        # A slip is at most a fifth of a key, or one letter of a short one.
        cutoff = 0.6 if closed or len(key) < 4 else min(0.8, 1 - 1 / len(key))
        meant = get_close_matches(key.lower(), known, 1, cutoff)
        if meant or closed:
            hint = f" Did you mean '{meant[0]}'?" if meant else ""
            findings.problems.append(f'"{where}{key}" is not a key that belongs there.{hint}')
        else:
            findings.notices.append(f'"{where}{key}" is passed over, as DeepSpeed passes it over.')


def _modernise(config: Json) -> None:
    """Respell what was written for an earlier DeepSpeed."""
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    of_loss_scale = set(_SECTIONS["fp16"]) - {"enabled"}
    ignored = {"fp16": {"opt_level", "fp16_opt_level"}, "bf16": of_loss_scale}
    for name, keys in ignored.items():
        if isinstance(config.get(name), dict):
            config[name] = {key: value for key, value in config[name].items() if key not in keys}


def _sift_section(section: Json, where: str, known: Collection[str], findings: Findings) -> None:
    drop_unknown(section, where, known, findings, closed=where[:-1] in KEYS["closed"])
    for key in list(section):
        name, value = where + key, section.pop(key)
        if value == "auto" and name not in _SWITCHES:
            continue
        if (name in _SECTIONS or key == "params") and not isinstance(value, dict):
            findings.problems.append(f'"{name}" must be an object in braces, not {value!r:.80}.')
            continue
        if name in _SECTIONS:
            _sift_section(value, f"{name}.", _SECTIONS[name], findings)
        with findings.collecting():
            section[key] = convert(value, _TYPES[name], f'"{name}"') if name in _TYPES else value


def _is_on(key: str, value: Any) -> bool:
    if key.endswith(("_size", ".stages")):
        return value not in (None, "auto", -1, 0, 1)
    if isinstance(value, dict) and "." not in key:  # A feature, or several, each with its switch.
        inner = (each for each in value.values() if isinstance(each, dict))
        return bool(value["enabled"]) if "enabled" in value else any(_is_on(key, i) for i in inner)
    return bool(value)
