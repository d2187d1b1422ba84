"""What a user can type and import. Both a release's code and today's are described with this."""

import argparse
import inspect
import pkgutil
from contextlib import suppress
from unittest import mock

from mattekd.cli import main

FIRST, SECOND = "8667796", "b580082"

COMMANDS = {FIRST: ["demo", "check-data", "train", "infer", "evaluate", "compose", "convert"]}
COMMANDS[FIRST] += ["export", "fetch", "taps"]
COMMANDS[SECOND] = [*COMMANDS[FIRST], "distill", "compare", "doctor"]
METRICS = ["pha_mad", "pha_mse", "pha_dtssd", "pha_grad", "pha_conn", "fgr_mad", "fgr_mse"]
FUNCTIONS = {}
FUNCTIONS[FIRST] = [
    *(f"mattekd.model:{name}" for name in ("MattingNetwork", "load_network")),
    *(f"mattekd.model:MattingNetwork.{name}" for name in ("forward", "predict")),
    *(f"mattekd.train_loss:{name}_loss" for name in ("matting", "coarse_matting", "segmentation")),
    *(f"mattekd.evaluation:{name}" for name in METRICS),
    *(f"mattekd.inference:{name}" for name in ("matte_video", "export_onnx", "export_bits")),
    "mattekd.distill.terms:register_term",
    *(f"mattekd.distill.terms:Term.{name}" for name in ("error", "adapter", "mean_error")),
]
FUNCTIONS[SECOND] = [
    *FUNCTIONS[FIRST],
    "mattekd:train",
    *(f"mattekd.inference:MattingStream{name}" for name in ("", ".matte", ".reset")),
    *(f"mattekd.model:{name}" for name in ("Backbone.blocks", "register_architecture")),
    "mattekd.distill.teachers:register_teacher",
    "mattekd.optimizers:register_optimizer",
]


def flags_of(command):
    """Describe each flag of a command by its spelling, and each positional by its place."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        suppress(SystemExit),
    ):
        main([command, "--help"])
    actions = shown.call_args.args[0]._actions
    positionals = [action for action in actions if not action.option_strings]
    return {
        name: {
            "required": action.required,
            "values": action.nargs,
            "choices": action.choices and list(action.choices),
            "default": _text(action.default),
            "help": action.help or "",
        }
        for action in actions
        for name in action.option_strings or [f"positional {positionals.index(action)}"]
    }


def arguments_of(function):
    parameters = inspect.signature(pkgutil.resolve_name(function)).parameters
    return {
        name: {
            "place": None if parameter.kind is parameter.KEYWORD_ONLY else place,
            "default": None if parameter.default is parameter.empty else repr(parameter.default),
        }
        for place, (name, parameter) in enumerate(parameters.items())
    }


def _text(default):
    if default is None or default is argparse.SUPPRESS:
        return None
    return " ".join(map(str, default)) if isinstance(default, list | tuple) else str(default)
