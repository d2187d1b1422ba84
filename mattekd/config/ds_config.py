"""Turning a user's DeepSpeed JSON into one that the trainer runs, or saying why it cannot."""

import copy
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from mattekd.config.recipes import locate, read_text
from mattekd.config.sections.engine import EngineSettings
from mattekd.config.settings import Settings
from mattekd.errors import MattekdError, suggestion

log = logging.getLogger(__name__)

Json = dict[str, Any]

_PRECISIONS = ("fp16", "bf16", "torch_autocast")
_SECTIONS = (*_PRECISIONS, "zero_optimization", "optimizer", "data_types")
_BATCH_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
_KNOWN_KEYS = (
    *_SECTIONS,
    *_BATCH_KEYS,
    "aio",
    "checkpoint",
    "comet",
    "comms_logger",
    "communication_data_type",
    "csv_monitor",
    "dataloader_drop_last",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "flops_profiler",
    "gradient_allreduce_op",
    "gradient_clipping",
    "gradient_predivide_factor",
    "log_level",
    "managed_gradient_accumulation",
    "memory_breakdown",
    "prescale_gradients",
    "sparse_gradients",
    "steps_per_print",
    "tensorboard",
    "timers",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)
_DATA_PARALLEL = "Only data parallelism is supported."
_MASTERS = "Master weights and the optimizer's state are always fp32."
_PLAIN_OFFLOAD = "Only plain offload to the CPU is supported."
_REFUSED = {
    "scheduler": "Use --lr-schedule and --warmup-steps, which count iterations and not passes.",
    "activation_checkpointing": "Use --activation-checkpointing.",
    "pipeline": _DATA_PARALLEL,
    "tensor_parallel": _DATA_PARALLEL,
    "sequence_parallel_size": _DATA_PARALLEL,
    "fp16.fp16_master_weights_and_grads": _MASTERS,
    "bf16.bf16_master_weights_and_grads": _MASTERS,
    "bf16.bf16_optimizer_states": _MASTERS,
    "data_types.buffer_dtype": "BatchNorm's statistics are always fp32.",
    "zero_optimization.zenflow": _PLAIN_OFFLOAD,
    "zero_optimization.reflow": _PLAIN_OFFLOAD,
    "zero_optimization.offload_optimizer.super_offload": _PLAIN_OFFLOAD,
}
# DeepSpeed's default takes 2 GB, whatever the size of the network.
_BUCKET_SIZE = 5_000_000


@dataclass(frozen=True)
class EngineConfig:
    """What to hand to DeepSpeed, and the optimizer's name and keyword arguments."""

    json: Json
    optimizer: str | None = None
    optimizer_options: Json = field(default_factory=dict)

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
        if _get(self.json, "torch_autocast.enabled"):
            half = self.json["torch_autocast"]["dtype"] in (
                "float16",
                "fp16",
                "half",
                "torch.float16",
            )
            return "autocast fp16" if half else "autocast bf16"
        return next(
            (name for name in ("fp16", "bf16") if _get(self.json, f"{name}.enabled")), "fp32"
        )

    def __str__(self) -> str:
        clipping = self.json["gradient_clipping"]
        clips = f"clipping at {clipping}" if clipping else "no clipping"
        return f"{self.precision}, ZeRO {self.zero_stage}, {clips}"


def read_json(path: Path) -> Json:
    """Read a DeepSpeed JSON file, and check what can be checked without knowing the job."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> Json:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise MattekdError(f'{path}: "{key}" is given twice.')
        return dict(pairs)

    text = read_text(locate(path))
    try:
        # As DeepSpeed reads it: comments and trailing commas are allowed.
        config = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        raise MattekdError(
            f"{path}, line {error.lineno} is not valid JSON: {error.msg}."
        ) from error
    if not isinstance(config, dict) or "{" not in text:
        raise MattekdError(f"{path} must hold a JSON object.")
    if "bfloat16" in config:
        config.setdefault("bf16", config.pop("bfloat16"))
    for key in _SECTIONS:
        if not isinstance(config.get(key, {}), dict):
            raise MattekdError(f'{path}: "{key}" must be an object in braces, not {config[key]}.')
    for key, advice in _REFUSED.items():
        if _get(config, key):
            raise MattekdError(f'{path}: remove "{key}". {advice}')
    return config


def student_config(settings: Settings, world_size: int, on_gpu: bool) -> EngineConfig:
    path = settings.deepspeed_config
    config = read_json(path) if path else {"fp16": {"enabled": "auto"}}
    try:
        batch_sizes = _batch_sizes(config, settings, world_size)
        options = _optimizer_options(config.pop("optimizer", {}), settings)
        _normalise(config, settings, on_gpu)
    except MattekdError as error:
        raise MattekdError(f"{path}: {error}") from error
    return EngineConfig(config | batch_sizes, settings.optimizer, options)


def teacher_config(settings: EngineSettings, student: EngineConfig, on_gpu: bool) -> EngineConfig:
    path = settings.teacher_deepspeed_config
    inherited = {
        key: copy.deepcopy(student.json[key]) for key in _PRECISIONS if key in student.json
    }
    config = read_json(path) if path else inherited
    if _get(config, "zero_optimization.stage") in (1, 2):
        log.warning("%s: ZeRO 1 and 2 shard an optimizer, so the teacher runs in ZeRO 0.", path)
        del config["zero_optimization"]
    config.get("zero_optimization", {}).pop("offload_optimizer", None)
    config.pop("optimizer", None)
    try:
        _normalise(config, settings, on_gpu)
    except MattekdError as error:
        raise MattekdError(f"{path}: {error}") from error
    return EngineConfig(config | {key: student.json[key] for key in _BATCH_KEYS})


def _normalise(config: Json, settings: EngineSettings, on_gpu: bool) -> None:
    # DeepSpeed passes over a top-level key that it does not know, so a typo would go unnoticed.
    for key in config:
        if key not in (*_KNOWN_KEYS, *_REFUSED) and not key.startswith(("_", "#", "//", "$")):
            if nearest := suggestion(key.lower(), (*_KNOWN_KEYS, *_REFUSED)):
                raise MattekdError(f'"{key}" is not a DeepSpeed key.{nearest}')
            log.warning('The DeepSpeed JSON has a key "%s" that mattekd does not know.', key)
    _choose_precision(config, settings, on_gpu)
    _drop_auto(config)
    _choose_zero(config)
    clipping = config.setdefault("gradient_clipping", 0.0)  # Left out, DeepSpeed would clip at 1.
    if type(clipping) not in (int, float) or not clipping >= 0:
        raise MattekdError(f'"gradient_clipping" must be a number from 0 up, not {clipping!r}.')
    config |= {"zero_force_ds_cpu_optimizer": False, "managed_gradient_accumulation": True}


def _choose_precision(config: Json, settings: EngineSettings, on_gpu: bool) -> None:
    if settings.disable_mixed_precision:
        for key in (*_PRECISIONS, "data_types", "communication_data_type"):
            config.pop(key, None)
    states = {name: config[name].get("enabled", False) for name in _PRECISIONS if name in config}
    for name, state in states.items():
        if state != "auto" and not isinstance(state, bool):
            raise MattekdError(f'"{name}.enabled" must be true, false or "auto", not {state!r}.')
    chosen = [name for name, state in states.items() if state is True]
    if len(chosen) > 1:
        raise MattekdError(f"enable only one of {' and '.join(chosen)}.")
    if on_gpu and not chosen:
        chosen = [name for name, state in states.items() if state == "auto"][:1]
    for name in states:
        config[name]["enabled"] = name in chosen
    if chosen == ["torch_autocast"] and config["torch_autocast"].get("dtype", "auto") == "auto":
        config["torch_autocast"]["dtype"] = "float16"
    # The network casts its own input, and keeps the fp32 frames for the refiner.
    config.get("fp16", {}).pop("auto_cast", None)
    config.get("bf16", {}).pop("check_grad_overflow", None)  # Non-finite steps are always skipped.


def _choose_zero(config: Json) -> None:
    zero = config.setdefault("zero_optimization", {})
    stage = zero.setdefault("stage", 0)
    if type(stage) is not int or not 0 <= stage <= 3:
        raise MattekdError(f'"zero_optimization.stage" must be 0, 1, 2 or 3, not {stage!r}.')
    zero.pop("compute_grad_norm", None)  # The norm is logged, and tells of non-finite gradients.
    for key in ("reduce_bucket_size", "allgather_bucket_size"):
        zero.setdefault(key, _BUCKET_SIZE)
    if stage == 3:
        # Every pass voids the trace of module calls, and searching it anew takes quadratic time.
        zero.setdefault("stage3_max_reuse_distance", 0)
    for key, least_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        device = _get(zero, f"{key}.device")
        if device == "nvme" or _get(zero, f"{key}.ratio") not in (None, 1):
            raise MattekdError(f'change "{key}". {_PLAIN_OFFLOAD}')
        if device == "cpu" and stage < least_stage:
            raise MattekdError(f'"{key}" needs ZeRO stage {least_stage} or above.')
    if stage < 2 and _get(config, "bf16.enabled") and _get(config, "data_types.grad_accum_dtype"):
        raise MattekdError('with bf16, "data_types.grad_accum_dtype" needs ZeRO stage 2 or 3.')


def _batch_sizes(config: Json, settings: EngineSettings, world_size: int) -> dict[str, int]:
    stated = {key: config[key] for key in _BATCH_KEYS if config.get(key, "auto") != "auto"}
    for key, value in stated.items():
        if type(value) is not int or value < 1:
            raise MattekdError(f'"{key}" must be a whole number above 0 or "auto", not {value!r}.')
    batch = settings.batch_size_per_gpu or stated.get("train_micro_batch_size_per_gpu")
    steps = settings.gradient_accumulation_steps or stated.get("gradient_accumulation_steps")
    per_rank = stated.get("train_batch_size", 0) // world_size
    batch = batch or per_rank // (steps or 1) or 1
    steps = steps or per_rank // batch or 1
    sizes = dict(zip(_BATCH_KEYS, (batch, steps, batch * steps * world_size), strict=True))
    for key, value in stated.items():
        if value != sizes[key]:
            raise MattekdError(
                f'"{key}" is {value}, which does not fit --batch-size-per-gpu {batch} and '
                f'--gradient-accumulation-steps {steps} on {world_size} rank(s). Set it to "auto".'
            )
    return sizes


def _optimizer_options(section: Json, settings: Settings) -> Json:
    decay = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    if not section:
        return decay
    kind, params = str(section.get("type")).lower(), section.get("params", {})
    if kind not in ("adam", "adamw") or not isinstance(params, dict):
        raise MattekdError(
            'the "optimizer" must be Adam or AdamW, with an object of "params". '
            "For another, remove it and use --optimizer."
        )
    if settings.optimizer not in ("adam", "adamw"):
        raise MattekdError(f'remove the "optimizer" to use --optimizer {settings.optimizer}.')
    params = {key: value for key, value in params.items() if value != "auto"}
    if "lr" in params:
        raise MattekdError(
            'set the optimizer\'s "lr" to "auto". The rates come from --lr, or from '
            "--learning-rate-backbone and the like."
        )
    params.pop("torch_adam", None)
    # As DeepSpeed reads it.
    decoupled = params.pop("adam_w_mode", True) or "adamw" in (kind, settings.optimizer)
    if unknown := [key for key in params if key not in ("betas", "eps", "weight_decay")]:
        raise MattekdError(f'the optimizer takes betas, eps and weight_decay, not "{unknown[0]}".')
    if decay | params != params | decay:
        raise MattekdError('"weight_decay" contradicts --weight-decay. Set it to "auto".')
    return params | decay | {"decoupled_weight_decay": decoupled}


def _drop_auto(section: Json) -> None:
    """Leave every remaining "auto" to its default."""
    for key, value in list(section.items()):
        if value == "auto":
            del section[key]
        elif isinstance(value, dict):
            _drop_auto(value)


def _get(config: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
