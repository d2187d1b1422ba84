"""The trainer's command line."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from mattekd.config.recipes import kind_of, locate, parse_value, read_recipe
from mattekd.config.settings import SECTIONS, Settings, flag
from mattekd.dataset.sources.index import natural_order
from mattekd.errors import MattekdError, suggestion

_METAVARS = {int: "N", float: "X", str: "TEXT", Mapping: "YAML"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MattekdError(f"{message[0].upper()}{message[1:]}.")


def plugins_in(argv: Sequence[str] | None) -> list[str]:
    """Return the values of --plugin. It is no setting, so that a recipe cannot run code."""
    return vars(_parser().parse_known_args(argv)[0]).get("plugin", [])


def parse_flags(argv: Sequence[str] | None) -> dict[str | None, Settings]:
    """Return each stage's settings by name. A plain run is one stage, named None.

    Later wins: defaults, the recipes, flags.
    """
    namespace, unknown = _parser().parse_known_args(argv)
    if unknown:
        known = [
            "--config",
            "--stages",
            "--plugin",
            *(flag(option.name) for option in fields(Settings)),
        ]
        word = unknown[0].partition("=")[0]
        raise MattekdError(f"'{word}' is not a flag.{suggestion(word, known)}")
    given = vars(namespace)
    recipe: dict[str, Any] = {}
    for path in given.get("config", []):
        recipe |= read_recipe(locate(path))
    flags: dict[str, Any] = {
        name: value if isinstance(value, bool) else parse_value(name, value, flag(name))
        for name in (option.name for option in fields(Settings))
        if (value := given.get(name)) is not None
    }
    if "stages" not in given:
        return {None: Settings(**recipe | flags)}
    if (recipe | flags).get("resume") not in (None, "auto"):
        raise MattekdError("With --stages, use --resume auto: each stage has its own checkpoints.")
    stages = _stage_files(given["stages"])
    return {path.stem: Settings(**read_recipe(path) | recipe | flags) for path in stages}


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
        help="Settings in YAML. May be repeated: a later one wins, and flags win over all.",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        metavar="FILE.py",
        help="Python to run first, which registers distillation terms. May be repeated.",
    )
    parser.add_argument(
        "--stages",
        nargs="+",
        metavar="RECIPE",
        help="Recipes, or a folder of them, to run in order, each from the last one's weights. "
        "--config and flags apply to all.",
    )
    # Launchers add these. The environment has the same rank, and DeepSpeed is always on.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)
    for section in SECTIONS:
        group = parser.add_argument_group(section.__doc__)
        for option in fields(section):
            name, about, choices = option.name, option.metadata["about"], option.metadata["choices"]
            dashed = name.replace("_", "-")
            if kind_of(name) is bool:
                group.add_argument(flag(name), action="store_true", help=about)
                group.add_argument(
                    f"--no-{dashed}", dest=name, action="store_false", help=argparse.SUPPRESS
                )
                continue
            group.add_argument(
                *dict.fromkeys([flag(name), f"--{dashed}"]),
                metavar="|".join(choices) or _METAVARS[kind_of(name)],
                help=about if option.default is None else f"{about} Default: {option.default}.",
            )
    return parser
