"""Checking the JSON's "scheduler" against DeepSpeed's own classes, and against the flags."""

from mattekd.config.ds_config import PEAK_KEYS, Json, is_amount
from mattekd.config.sections import flag
from mattekd.config.settings import Settings
from mattekd.engine.ds_config.findings import Findings
from mattekd.engine.ds_config.keys import drop_unknown
from mattekd.engine.schedulers import SCHEDULERS, schedule_of
from mattekd.errors import MattekdError, first_line, suggestion

_FROM_FLAGS = {
    "warmup_steps": ("warmup_num_steps", "cycle_first_step_size"),
    "schedule_steps": ("total_num_steps",),
}


def check_scheduler(section: Json, settings: Settings, findings: Findings) -> None:
    if not section:
        return
    before = len(findings.problems)
    name, params = str(section.get("type")), section.setdefault("params", {})
    if name not in SCHEDULERS:
        raise MattekdError(
            f'"scheduler.type" must be one of {", ".join(SCHEDULERS)}, not {name!r:.80}.'
            f"{suggestion(name, SCHEDULERS)}"
        )
    _check_params(name, params, findings)
    if len(findings.problems) == before:
        try:
            schedule = schedule_of(settings, section, {"trial": 1.0}, horizon=1000)
            for iteration in (1, 10**9):
                schedule(iteration)
        except (ValueError, ArithmeticError) as error:
            findings.problems.append(f'"scheduler": {first_line(error)}.')
    _check_flags(params, settings, findings)


def _check_params(name: str, params: Json, findings: Findings) -> None:
    known = SCHEDULERS[name]
    drop_unknown(params, "scheduler.params.", known, findings)
    for key, parameter in known.items():
        value = params.get(key, "auto")
        if key not in params and parameter.default is parameter.empty:
            findings.problems.append(f'{name} needs "{key}", as a number or "auto".')
        if key == "warmup_type":
            fits, expected = value in ("log", "linear"), '"log" or "linear"'
        elif isinstance(parameter.default, bool):
            fits, expected = isinstance(value, bool), "true or false"
        elif key == PEAK_KEYS.get(name):
            fits, expected = is_amount(value) and value > 0, "one number above 0"
        else:
            fits, expected = is_amount(value) or value == parameter.default, "one number from 0 up"
        if not fits and value != "auto":
            findings.problems.append(
                f'"scheduler.params.{key}" must be {expected}, not {value!r:.80}.'
            )


def _check_flags(params: Json, settings: Settings, findings: Findings) -> None:
    if settings.lr_schedule != "constant":
        findings.problems.append(
            f'"scheduler" contradicts --lr-schedule {settings.lr_schedule}. Remove it, or give '
            "--lr-schedule constant."
        )
    for name, keys in _FROM_FLAGS.items():
        given = getattr(settings, name)
        stated = next((params[key] for key in keys if key in params), None)
        # The run's length also paces other things, so it need not go into the scheduler.
        unused = stated is None and name == "warmup_steps"
        if given and (unused or stated not in (None, "auto", given)):
            findings.problems.append(
                f'"scheduler" contradicts {flag(name)} {given}. Set its '
                f'"{next((key for key in keys if key in params), keys[0])}" to "auto".'
            )
