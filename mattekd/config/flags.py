"""The trainer's command line."""

import argparse
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from mattekd.config.arguments import add_flags, add_plugin_flag
from mattekd.config.ds_config import settings_in
from mattekd.config.recipes import locate, read_recipe
from mattekd.config.sections import flag
from mattekd.config.sections.distillation import TEACHER_SETTINGS
from mattekd.config.settings import SECTIONS, TYPES, Settings, spread_lr
from mattekd.config.values import convert
from mattekd.errors import MattekdError, suggestion
from mattekd.paths import natural_order


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MattekdError(f"{message[0].upper()}{message[1:]}.")


def plugins_in(argv: Sequence[str] | None) -> list[str]:
    """Return the values of --plugin. It is no setting, so that a recipe cannot run code."""
    return vars(_parser().parse_known_args(argv)[0]).get("plugin", [])


def parse_flags(argv: Sequence[str] | None) -> dict[str | None, Settings]:
    """Return each stage's settings by name. A plain run is one stage, named None."""
    namespace, unknown = _parser().parse_known_args(argv)
    if unknown:
        known = ["--config", "--stages", "--plugin", *map(flag, TYPES)]
        word = unknown[0].partition("=")[0]
        raise MattekdError(f"'{word}' is not a flag.{suggestion(word, known)}")
    return settings_from(vars(namespace))


def settings_from(given: Mapping[str, Any]) -> dict[str | None, Settings]:
    """Do the same for the values of flags, by name. Later wins: the JSON, recipes, flags."""
    recipe: dict[str, Any] = {}
    for path in given.get("config", []):
        recipe |= read_recipe(locate(path))
    flags = spread_lr({name: value for name, value in given.items() if name in TYPES})
    if "stages" not in given:
        return {None: _settled(recipe, flags)}
    if (recipe | flags).get("resume") not in (None, "auto"):
        raise MattekdError("With --stages, use --resume auto: each stage has its own checkpoints.")
    stages = _stage_files(given["stages"])
    return {path.stem: _settled(read_recipe(path) | recipe, flags) for path in stages}


def _settled(recipe: dict[str, Any], flags: dict[str, Any]) -> Settings:
    values = recipe | flags
    if flags.get("distill") is False:
        values["distill_terms"] = None
        untaught = _over_json({k: v for k, v in values.items() if k not in TEACHER_SETTINGS})
        if not untaught.needs_teacher:
            return untaught
    return _over_json(values)


def _over_json(values: dict[str, Any]) -> Settings:
    name = "deepspeed_config"
    path = convert(values.get(name), TYPES[name], flag(name))
    return Settings(**(settings_in(path) if path else {}) | values | {name: path})


def _stage_files(paths: Sequence[str]) -> list[Path]:
    files: list[Path] = []
    for path in map(locate, paths):
        inside = [p for p in path.glob("[!.]*") if p.suffix.lower() in (".yaml", ".yml")]
        if path.is_dir() and not inside:
            raise MattekdError(f"--stages: {path} holds no recipe.")
        files += sorted(inside, key=lambda p: natural_order(p.name)) or [path]
    if len({file.stem for file in files}) < len(files):
        raise MattekdError(
            "--stages: each recipe needs a name of its own, which names its folders."
        )
    return files


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        usage="deepspeed train_ds.py [--config RECIPE] [flags]",
        description="Train or distil a video matting network. A switch --x is undone by --no-x.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # An abbreviation would break when a later release adds a flag.
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="RECIPE",
        help="Read settings from this YAML file. If several are given, a later one wins. "
        "Flags win over all of them.",
    )
    add_plugin_flag(parser)
    parser.add_argument(
        "--stages",
        nargs="+",
        metavar="RECIPE",
        help="Run these recipes, or a folder of them, in order. Each starts from the weights of "
        "the one before, and --config and the flags apply to all.",
    )
    # Launchers add these. The environment has the same rank, and DeepSpeed is always on.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)
    for section in SECTIONS:
        add_flags(parser.add_argument_group(section.__doc__), section)
    return parser
