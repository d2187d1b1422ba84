"""Turning a section of settings into command-line flags."""

import argparse
from functools import partial
from typing import Any

from mattekd.config.recipes import read_mapping
from mattekd.config.sections import Section, flag

_METAVARS = {"integer": "N", "number": "X", "path": "PATH", "array": "LIST", "object": "YAML"}


def add_flags(parser: argparse._ActionsContainer, section: type[Section]) -> None:
    """The flags only collect text. The section converts and checks it, and fills in defaults."""
    for name, schema in section.describe().items():
        dashed, options = name.replace("_", "-"), dict(schema.get("argparse", {}))
        about, default = schema["description"].replace("%", "%%"), schema.get("default")
        names = options.pop("names", None) or [*dict.fromkeys([flag(name), f"--{dashed}"])]
        kind = schema.get("format", schema.get("type", ""))
        if kind == "boolean":
            turn, undo = ("store_false", "store_true") if default else ("store_true", "store_false")
            parser.add_argument(*names, dest=name, action=turn, help=about)
            parser.add_argument(
                f"--no-{names[0][2:]}", dest=name, action=undo, help=argparse.SUPPRESS
            )
            continue
        choices = "|".join(schema.get("enum", ()))
        options.setdefault("metavar", choices or _METAVARS.get(kind, "TEXT"))
        if options["metavar"] == "YAML":
            options["type"] = partial(read_mapping, where=flag(name))
        if options.get("nargs") == 2:
            options["metavar"] = "W", "H"
        if names != [name]:  # It is no positional argument.
            options |= {"dest": name, "required": "default" not in schema}
        if default not in (None, []):
            about += f" The default is {as_typed(default, ' ' if 'nargs' in options else ',')}."
        parser.add_argument(*names, help=about, **options)


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    """It is in no section, so that a recipe cannot run code."""
    parser.add_argument(
        "--plugin",
        action="append",
        metavar="FILE.py",
        help="Run this Python file first, so that what it registers can be used. The flag may be "
        "repeated.",
    )


def as_typed(value: Any, separator: str = ",") -> str:
    """Return a stored setting's value as it is typed after its flag."""
    return separator.join(map(str, value)) if isinstance(value, list) else str(value)
