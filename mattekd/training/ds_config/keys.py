"""Which keys of a JSON are misspelt, which change nothing, and which cannot be served."""

from difflib import SequenceMatcher
from typing import Any

from mattekd.config.ds_config import Json, value_at
from mattekd.errors import suggestion
from mattekd.training.ds_config.findings import Findings
from mattekd.training.engine.schema import REMOVED_KEYS, Keys, OnlyKeys, known_keys, objections

_OWN_CHECKPOINTS = "mattekd writes checkpoints of its own"
_IDLE = {
    "activation_checkpointing": "--activation-checkpointing recomputes the activations",
    "aio": "nothing is offloaded to a disk",
    "autotuning": "the autotuner does not run here; --dry-run shows what a batch takes",
    "checkpoint": _OWN_CHECKPOINTS,
    "datastates_ckpt": _OWN_CHECKPOINTS,
    "nebula": _OWN_CHECKPOINTS,
    "data_parallel_size": "all ranks are data-parallel",
    "graph_harvesting": "DeepSpeed has dropped it",
    "pipeline": "the network is not a pipeline",
    "sparse_attention": "the network has no attention",
    "sparse_gradients": "the network has no embeddings",
}
_DATA_PARALLEL = "A small convolutional network is trained with data parallelism only."
_TRANSFORMERS = "It is for transformers."
_MASTERS = "Master weights and the optimizer's state are always fp32."
_PLAIN_OFFLOAD = "Only plain offload to the CPU is supported."
_REFUSED = {
    "pipeline.stages": _DATA_PARALLEL,
    "tensor_parallel.autotp_size": _DATA_PARALLEL,
    "sequence_parallel_size": _DATA_PARALLEL,
    "expert_parallel.enabled": _DATA_PARALLEL,
    "data_efficiency.enabled": _TRANSFORMERS,
    "hybrid_engine.enabled": _TRANSFORMERS,
    "quantization.subchannel.enabled": _TRANSFORMERS,
    "compile.deepcompile": "The passes differ in shape from step to step, and are not compiled.",
    "fp16.fp16_master_weights_and_grads": _MASTERS,
    "bf16.bf16_master_weights_and_grads": _MASTERS,
    "bf16.bf16_optimizer_states": _MASTERS,
    "zero_optimization.legacy_stage1": "DeepSpeed has dropped it.",
    "zero_optimization.zenflow": _PLAIN_OFFLOAD,
    "zero_optimization.reflow": _PLAIN_OFFLOAD,
    "zero_optimization.offload_optimizer.super_offload": _PLAIN_OFFLOAD,
}


def sift(config: Json, findings: Findings) -> None:
    """Leave only the keys that DeepSpeed knows, and that do something here."""
    check_keys(config, known_keys(), "", findings)
    for key, advice in _REFUSED.items():
        if _is_on(key, value := _take(config, key)):
            findings.problems.append(f'remove "{key}", which is {value!s:.40}. {advice}')
    for key, reason in _IDLE.items():
        if _take(config, key):
            findings.notices.append(f'"{key}" changes nothing, since {reason}.')
    for key in REMOVED_KEYS:
        if _is_on(key, _take(config, key)):
            findings.problems.append(f'remove "{key}". DeepSpeed has dropped it.')


def check_keys(section: Json, known: Keys, where: str, findings: Findings) -> None:
    """Take out each key that is unknown, or whose value is not of its default's kind."""
    for key, value in list(section.items()):
        name, default = f'"{where}{key}"', known.get(key)
        if key not in known:
            meant = [each for each in known if _is_slip(key.lower(), each)]
            if meant or isinstance(known, OnlyKeys):
                nearest = suggestion(key.lower(), meant or known)
                findings.problems.append(f"{name} is not a key that belongs there.{nearest}")
            else:
                findings.notices.append(f"{name} is passed over, as DeepSpeed would pass it over.")
        elif isinstance(default, Keys) and isinstance(value, dict):
            check_keys(value, default, f"{where}{key}.", findings)
            continue
        elif isinstance(default, Keys) and value == "auto":
            pass  # The section is left to its defaults.
        elif expected := _misfit(value, default):
            findings.problems.append(f"{name} must be {expected}, not {value!r:.80}.")
        else:
            continue
        del section[key]


def check_values(config: Json, findings: Findings) -> None:
    """Take out each section that DeepSpeed objects to. It stops at the first, so ask for each."""
    for key in list(config):
        for inside, objection in objections({key: config[key]}):
            name = ".".join(filter(None, (key, inside.removeprefix(f"{key}."))))
            findings.problems.append(f'"{name}": {objection.rstrip(".")}.')
            config.pop(key, None)


def _misfit(value: Any, default: Any) -> str | None:
    if isinstance(default, Keys):
        return "an object in braces"
    if value == "auto":
        return None
    if isinstance(default, bool):
        return None if value in (True, False) else "true or false"
    return "a number" if type(default) in (int, float) and type(value) not in (int, float) else None


def _is_slip(key: str, known: str) -> bool:
    """Tell a slip of the fingers from another program's key, such as "comms_config"."""
    one_letter_off = len(key) == len(known) and sum(map(str.__ne__, key, known)) == 1
    is_near = SequenceMatcher(None, key, known).ratio() >= 0.8
    return is_near or one_letter_off or sorted(key) == sorted(known)


def _take(config: Json, dotted_key: str) -> Any:
    outer, _, key = dotted_key.rpartition(".")
    section = value_at(config, outer) if outer else config
    return section.pop(key, None) if isinstance(section, dict) else None


def _is_on(key: str, value: Any) -> bool:
    if key.endswith(("_size", ".stages")):
        return value not in (None, "auto", -1, 0, 1)
    if isinstance(value, dict) and key in REMOVED_KEYS:
        inner = (each for each in value.values() if isinstance(each, dict))
        return bool(value["enabled"]) if "enabled" in value else any(_is_on(key, i) for i in inner)
    return bool(value) and value != "auto"
