"""The JSON's "optimizer", as one of ours and its keyword arguments."""

import inspect

import torch

from mattekd.config.ds_config import COMPRESSED_OPTIMIZERS, Json, is_amount, optimizer_named
from mattekd.config.settings import Settings
from mattekd.errors import MattekdError
from mattekd.optimizers import OPTIMIZERS
from mattekd.training.ds_config.findings import Findings
from mattekd.training.ds_config.keys import check_keys
from mattekd.training.engine.schema import OnlyKeys

_ADAMS = ("adam", "adamw")
_SECTION = OnlyKeys(type=None, params=None, legacy_fusion=False)
# These choose among implementations of the same arithmetic.
_IDLE = ("torch_adam", "set_grad_none", "fp32_optimizer_states", "fused", "foreach")
_COMPRESSION = (
    *("freeze_step", "cuda_aware", "comm_backend_name", "var_freeze_step", "var_update_scaler"),
    *("local_step_scaler", "local_step_clipper", "coeff_beta", "factor_max", "factor_min"),
    "factor_threshold",
)
_ONLY_OFF = {"max_grad_norm": 'Use "gradient_clipping".', "amsgrad": "It is not supported."}


def read_optimizer(
    section: Json, settings: Settings, has_own_rate: bool, findings: Findings
) -> tuple[str, Json]:
    """Return the optimizer's name and options. `has_own_rate` says that a scheduler sets one."""
    decay = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    if not section:
        return settings.optimizer, decay
    check_keys(section, _SECTION, "optimizer.", findings)
    kind, params = optimizer_named(section), section.get("params", {})
    if kind is None or not isinstance(params, dict):
        raise MattekdError('the "optimizer" needs a "type", and an object as its "params".')
    name = settings.optimizer
    if kind != name.lower() and not (kind in _ADAMS and name in _ADAMS):
        raise MattekdError(f'remove the "optimizer" to use --optimizer {name}.')
    name = next((each for each in OPTIMIZERS if each.lower() == name.lower()), name)
    params = {key: v for key, v in params.items() if v != "auto" and key not in _IDLE}
    if section["type"].lower() in COMPRESSED_OPTIMIZERS:
        params = {key: value for key, value in params.items() if key not in _COMPRESSION}
        findings.notices.append(f"DeepSpeed has dropped {section['type']}, so {name} is used.")
    for key, advice in _ONLY_OFF.items():
        if params.pop(key, None):
            findings.problems.append(f'remove "optimizer.params.{key}". {advice}')
    rate = params.pop("lr", 1)
    if not is_amount(rate) or not (rate or has_own_rate):
        findings.problems.append(f'the optimizer\'s "lr" must be above 0 or "auto", not {rate!r}.')
    if known := _options_of(name):
        check_keys(params, known, "optimizer.params.", findings)
    if decay | params != params | decay:
        findings.problems.append('"weight_decay" contradicts --weight-decay. Set it to "auto".')
    return name, _as_deepspeed_reads(kind, name, params | decay)


def check_optimizer(name: str, options: Json, zero_stage: int, findings: Findings) -> None:
    spec = OPTIMIZERS[name]
    if zero_stage > 0 and not spec.works_on_shards:
        findings.problems.append(
            f"--optimizer {name} needs whole parameters, and ZeRO stage {zero_stage} cuts them up. "
            "Set the stage to 0."
        )
    try:
        spec.try_out(options)
    except Exception as error:  # Also a plugin's.
        reason = " ".join(str(error).split()) or type(error).__name__
        findings.problems.append(f"--optimizer {name}: {reason}")


def _options_of(name: str) -> OnlyKeys | None:
    """Return the keys that "params" may have, or None if the optimizer takes any."""
    build = torch.optim.Adam if name in _ADAMS else OPTIMIZERS[name].build
    parameters = list(inspect.signature(build).parameters.values())[1:]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    known = OnlyKeys({each.name: each.default for each in parameters})
    if name in _ADAMS:
        known |= {"adam_w_mode": True, "bias_correction": True}
    if name == "muon":
        known["momentum"] = 0.9
    return known


def _as_deepspeed_reads(kind: str, name: str, options: Json) -> Json:
    if name in _ADAMS:
        decoupled = options.pop("adam_w_mode", True) or "adamw" in (kind, name)
        options.setdefault("decoupled_weight_decay", bool(decoupled))
    elif name == "sgd":
        options.setdefault("momentum", 0)
    elif name == "muon" and "momentum" in options:
        options.setdefault("betas", [options.pop("momentum"), 0.98])
    if isinstance(betas := options.get("betas"), list) and all(map(is_amount, betas)):
        options["betas"] = list(map(float, betas))  # torch refuses a 0 that is an integer.
    return options
