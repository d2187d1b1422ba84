"""The part of a JSON that goes on to DeepSpeed: precision, ZeRO, clipping and the batch."""

import math

from mattekd.config.ds_config import Json, value_at
from mattekd.config.sections.engine import EngineSettings
from mattekd.engine.ds_config.findings import Findings
from mattekd.engine.ds_config.keys import BATCH_KEYS, PRECISIONS
from mattekd.engine.parsing import dtype_named, objections
from mattekd.engine.runtime import has_bf16
from mattekd.errors import MattekdError

# DeepSpeed's default takes 2 GB, whatever the size of the network.
_BUCKET_SIZE = 5_000_000
_NEEDS_CUDA = (
    "deterministic_mode",
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
)


def normalise(config: Json, settings: EngineSettings, on_gpu: bool, findings: Findings) -> None:
    """Make a sifted JSON, less its optimizer, scheduler and batch, one that the engine runs."""
    precision = _choose_precision(config, settings, on_gpu, findings)
    for key in list(config):  # DeepSpeed stops at its first objection, so ask for each section.
        for inside, objection in objections({key: config[key]}):
            name = ".".join(filter(None, (key, inside.removeprefix(f"{key}."))))
            findings.problems.append(f'"{name}": {objection.rstrip(".")}.')
            config.pop(key, None)
    _choose_zero(config, findings)
    _check_data_types(config, precision, findings)
    config.setdefault("gradient_clipping", 0.0)  # DeepSpeed would clip at 1.
    if config.get("steps_per_print") == math.inf:  # Never. No log in JSON could hold that value.
        del config["steps_per_print"]
    if not on_gpu:
        findings.problems += [f'"{k}" needs a GPU.' for k in _NEEDS_CUDA if value_at(config, k)]
    config |= {"zero_force_ds_cpu_optimizer": False, "managed_gradient_accumulation": True}
    findings.problems += [f"{objection.rstrip('.')}." for _, objection in objections(config)]


def take_batch_sizes(config: Json, settings: EngineSettings, world_size: int) -> dict[str, int]:
    stated = {key: config.pop(key) for key in BATCH_KEYS if key in config}
    batch = settings.batch_size_per_gpu or stated.get("train_micro_batch_size_per_gpu")
    steps = settings.gradient_accumulation_steps or stated.get("gradient_accumulation_steps")
    per_rank = stated.get("train_batch_size", 0) // world_size
    batch = batch or per_rank // (steps or 1) or 1
    steps = steps or per_rank // batch or 1
    sizes = dict(zip(BATCH_KEYS, (batch, steps, batch * steps * world_size), strict=True))
    if misfits := [f'"{key}" is {value}' for key, value in stated.items() if value != sizes[key]]:
        raise MattekdError(
            f"{' and '.join(misfits)}, which does not fit --batch-size-per-gpu {batch} and "
            f'--gradient-accumulation-steps {steps} on {world_size} rank(s). Set it to "auto".'
        )
    return sizes


def _choose_precision(
    config: Json, settings: EngineSettings, on_gpu: bool, findings: Findings
) -> str:
    """Turn on at most one precision, and return that of the weights."""
    amp = config.pop("amp", {})
    if amp.get("enabled") and amp.get("opt_level") != "O0":
        config.setdefault("torch_autocast", {"enabled": amp["enabled"]})
        findings.notices.append('DeepSpeed has dropped "amp", so it is read as "torch_autocast".')
    if settings.disable_mixed_precision:
        for key in (*PRECISIONS, "data_types", "communication_data_type"):
            config.pop(key, None)
    states = {name: config[name].get("enabled") for name in PRECISIONS if name in config}
    chosen = [name for name, state in states.items() if state is True]
    if len(chosen) > 1:
        findings.problems.append(f"enable only one of {' and '.join(chosen)}.")
    if on_gpu and not chosen:
        chosen = [name for name, state in states.items() if state == "auto"]
    arithmetic = weights = next(iter(chosen), "fp32")
    for name in states:
        config[name]["enabled"] = name == arithmetic
    if arithmetic == "torch_autocast":
        arithmetic, weights = dtype_named(config[arithmetic].get("dtype", "fp16")) or "", "fp32"
        if arithmetic not in ("fp16", "bf16"):
            findings.problems.append('"torch_autocast.dtype" must be float16 or bfloat16.')
        config["torch_autocast"]["dtype"] = "bf16" if arithmetic == "bf16" else "fp16"
    if arithmetic == "bf16" and not has_bf16():
        findings.problems.append("this GPU has no bf16. Use fp16.")
    # The network casts its own input, and keeps the fp32 frames for the refiner.
    config.get("fp16", {}).pop("auto_cast", None)
    config.get("bf16", {}).pop("check_grad_overflow", None)  # Non-finite steps are always skipped.
    return weights


def _choose_zero(config: Json, findings: Findings) -> None:
    zero = config.setdefault("zero_optimization", {"stage": 0})
    stage = zero["stage"]
    zero.pop("compute_grad_norm", None)  # The norm is logged, and tells of non-finite gradients.
    for key in ("reduce_bucket_size", "allgather_bucket_size"):
        zero.setdefault(key, _BUCKET_SIZE)
    if stage in (1, 2) and float(zero["allgather_bucket_size"]) % 2:
        findings.problems.append('"zero_optimization.allgather_bucket_size" must be even.')
    if stage == 3 and "max_reuse_distance" not in zero:
        # Every pass voids the trace of module calls, and searching it anew takes quadratic time.
        zero.setdefault("stage3_max_reuse_distance", 0)
    for key, old_key, least_stage in (
        ("offload_optimizer", "cpu_offload", 1),
        ("offload_param", "cpu_offload_param", 3),
    ):
        if zero.pop(old_key, False):
            zero.setdefault(key, {"device": "cpu"})
        offload = zero.get(key, {})
        is_partial = offload.pop("ratio", 1) != 1
        if offload.get("device", "none") == "none":
            continue
        if stage < least_stage:
            del zero[key]
            findings.notices.append(f'"{key}" changes nothing below ZeRO stage {least_stage}.')
        elif offload["device"] == "nvme" or is_partial:
            offload["device"] = "cpu"
            findings.notices.append(f'"{key}" is read as a plain offload to the CPU.')
    if stage >= 2:  # There DeepSpeed refuses them, and they only reorder a division.
        for key, default in (("prescale_gradients", False), ("gradient_predivide_factor", 1)):
            if config.pop(key, default) != default:
                findings.notices.append(f'"{key}" is passed over in ZeRO stage {stage}.')


def _check_data_types(config: Json, precision: str, findings: Findings) -> None:
    given, zero = config.get("data_types", {}), config["zero_optimization"]
    allowed = {
        "param_dtype": [precision],
        "buffer_dtype": ["fp32"],  # BatchNorm's statistics would stall in 16 bits.
        "grad_accum_dtype": ["fp32", "fp16", "bf16"] if zero["stage"] else [precision],
    }
    for key, dtypes in allowed.items():
        if key in given and dtype_named(given[key]) not in dtypes:
            findings.problems.append(
                f'with {precision} weights in ZeRO stage {zero["stage"]}, "data_types.{key}" '
                f"must be {' or '.join(dtypes)}."
            )
    accumulation = dtype_named(given.get("grad_accum_dtype"))
    if (precision, accumulation, zero["stage"]) == ("bf16", "fp32", 1):
        zero["stage"] = 2  # In stage 1, DeepSpeed has another optimizer for this one case.
        findings.notices.append("bf16 with fp32 gradients runs in ZeRO stage 2 instead of 1.")
