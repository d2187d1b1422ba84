"""The JSON's "optimizer", as one of ours and its keyword arguments."""

import inspect

import torch

from mattekd.config.ds_config import COMPRESSED_OPTIMIZERS, Json, is_amount, optimizer_named
from mattekd.config.settings import Settings
from mattekd.engine.ds_config.findings import Findings
from mattekd.engine.ds_config.keys import KEYS, drop_unknown
from mattekd.errors import MattekdError
from mattekd.optimizers import OPTIMIZERS

_ADAMS = ("adam", "adamw")
_OF_DEEPSPEED = {
    **dict.fromkeys(_ADAMS, ("adam_w_mode", "bias_correction")),
    "muon": ("muon_lr", "adam_lr", "adam_w_mode"),
}
_ONLY_OFF = {
    "max_grad_norm": 'Use "gradient_clipping".',
    **dict.fromkeys(("amsgrad", "initial_accumulator_value"), "It is not supported."),
}


def read_optimizer(
    section: Json, settings: Settings, peak: float | None, findings: Findings
) -> tuple[str, Json]:
    """Return the optimizer's name and options. `peak` is the rate that a scheduler sets."""
    name = settings.optimizer
    options = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    if section:
        name = next((each for each in OPTIMIZERS if each.lower() == name.lower()), name)
        params = _checked_params(section, name, peak, findings)
        if options | params != params | options:
            findings.problems.append('"weight_decay" contradicts --weight-decay. Set it to "auto".')
        options = params | options
        if name == "muon":
            _respell_muon(options, peak, settings.learning_rate_decoder)
        _as_deepspeed_reads(section, name, options)
    spec = OPTIMIZERS[name]
    try:
        spec.try_out(options)
    except Exception as error:  # Also a plugin's.
        reason = " ".join(str(error).split()) or type(error).__name__
        findings.problems.append(f"--optimizer {name}: {reason}")
    return name, options


def _checked_params(section: Json, name: str, peak: float | None, findings: Findings) -> Json:
    if (kind := optimizer_named(section)) is None:
        raise MattekdError('the "optimizer" needs a "type".')
    if kind != name.lower() and not (kind in _ADAMS and name in _ADAMS):
        raise MattekdError(f'remove the "optimizer" to use --optimizer {name}.')
    unused = KEYS["implementation"]
    if section["type"].lower() in COMPRESSED_OPTIMIZERS:
        unused = unused + KEYS["compression"]
        findings.notices.append(f"DeepSpeed has dropped {section['type']}, so {name} is used.")
    params = {k: v for k, v in section.get("params", {}).items() if v != "auto" and k not in unused}
    for key, advice in _ONLY_OFF.items():
        if params.pop(key, None):
            findings.problems.append(f'remove "optimizer.params.{key}". {advice}')
    for key in params.keys() & {"lr", "muon_lr", "adam_lr"}:
        if not is_amount(rate := params[key]) or not (rate or peak):
            raise MattekdError(f'the optimizer\'s "{key}" must be above 0 or "auto", not {rate!r}.')
    build = torch.optim.Adam if name in _ADAMS else OPTIMIZERS[name].build
    taken = list(inspect.signature(build).parameters.values())[1:]
    if not any(each.kind is each.VAR_KEYWORD for each in taken):
        known = ["lr", *(each.name for each in taken), *_OF_DEEPSPEED.get(name, ())]
        drop_unknown(params, "optimizer.params.", known, findings, closed=name != "muon")
    return params


def _respell_muon(options: Json, peak: float | None, default_rate: float) -> None:
    options.pop("adam_w_mode", None)
    if options.keys() & {"muon_lr", "adam_lr"}:
        of_adam = options.pop("adam_lr", options.get("lr", default_rate))
        of_muon = options.pop("muon_lr", options.get("lr", 0.02))
        # A scheduler with a rate of its own gives it to both.
        options["matrix_rate"] = 1.0 if peak or not of_adam else of_muon / of_adam
    if "momentum" in options and "betas" not in options:
        options["betas"] = [options.pop("momentum"), 0.98]


def _as_deepspeed_reads(section: Json, name: str, options: Json) -> None:
    options.pop("lr", None)  # It is in the settings.
    if name in _ADAMS:
        decoupled = options.pop("adam_w_mode", True) or "adamw" in (optimizer_named(section), name)
        options.setdefault("decoupled_weight_decay", bool(decoupled))
        if decoupled and section.get("params", {}).get("torch_adam"):
            options.setdefault("weight_decay", 0.01)  # DeepSpeed builds torch's AdamW.
    elif name == "sgd":
        options.setdefault("momentum", 0)
    if isinstance(betas := options.get("betas"), list) and all(map(is_amount, betas)):
        options["betas"] = list(map(float, betas))  # torch refuses a 0 that is an integer.
