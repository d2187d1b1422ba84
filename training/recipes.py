"""Recipes: settings in YAML, under the names of their flags."""

import re
import typing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml

import mattekd
from mattekd.errors import MattekdError, first_line, suggestion
from mattekd.training.settings import Settings

_VERSION = 1
_OPTIONS = {option.name: option for option in fields(Settings)}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "some text"}


def locate(path: str) -> Path:
    """Return the path; or, for a missing `recipes/…` or `ds_configs/…`, the installed copy."""
    given = Path(path).expanduser()
    shipped = Path(mattekd.__file__).parent / given
    if not given.exists() and given.parts[:1] in (("recipes",), ("ds_configs",)):
        return shipped if shipped.exists() else given
    return given


def read_text(path: Path) -> str:
    """Read a settings file in any of the encodings that editors save."""
    try:
        content = path.read_bytes()
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except UnicodeError as error:
        raise MattekdError(f"{path} is not UTF-8 text.") from error


def kind_of(name: str) -> type:
    """Return a setting's type, without its `| None`."""
    annotation = _OPTIONS[name].type
    return (typing.get_args(annotation) or (annotation,))[0]


def parse_value(name: str, text: str, where: str) -> Any:
    """Convert the text of a flag or a recipe key to its setting's type."""
    kind = kind_of(name)
    try:
        if not text.strip():
            raise ValueError
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise MattekdError(f"{where} must be {_KINDS[kind]}, not '{text}'.") from None


def read_recipe(path: Path) -> dict[str, Any]:
    """Return the settings that a recipe gives."""
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        name = re.sub(r"[- ]", "_", str(key.value).lstrip("-"))
        where = f"{path}, line {key.start_mark.line + 1}: '{key.value}'"
        if name not in _OPTIONS and name != "version":
            raise MattekdError(f"{where} is not a setting.{suggestion(name.lower(), _OPTIONS)}")
        if name in values:
            raise MattekdError(f"{where} is given twice.")
        if not isinstance(node, yaml.ScalarNode):
            raise MattekdError(f"{where} takes a single value.")
        if name == "version":
            if node.value != str(_VERSION):
                raise MattekdError(f"{where} is {node.value}, and this release reads {_VERSION}.")
        elif node.tag.endswith(":null") and _OPTIONS[name].default is None:
            values[name] = None
        else:
            text = "" if node.tag.endswith(":null") else node.value
            values[name] = parse_value(name, text, where)
    return values


def as_recipe(settings: Settings) -> str:
    return yaml.safe_dump({"version": _VERSION, **asdict(settings)}, sort_keys=False)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    # Nodes and not values, since YAML reads 1e-4 as text and `off` as false, and drops duplicates.
    try:
        root = yaml.compose(read_text(path), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MattekdError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise MattekdError(f"{path} is not valid YAML: {first_line(error)}.") from error
    if not isinstance(root, yaml.MappingNode):
        raise MattekdError(f"{path} is not a recipe: it must hold lines of `setting: value`.")
    return root.value
