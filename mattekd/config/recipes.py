"""Recipes: settings in YAML, under the names of their flags."""

import re
import typing
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import yaml

import mattekd
from mattekd.config.settings import LISTS, Settings
from mattekd.config.values import convert
from mattekd.errors import MattekdError, first_line, suggestion

_VERSION = 1
_DEEPEST = 4
_OPTIONS = {option.name: option for option in fields(Settings)}


def shipped(path: str | Path) -> Path:
    """Return the installed copy of a file under `recipes/` or `ds_configs/`."""
    return Path(mattekd.__file__).parent / path


def locate(path: str) -> Path:
    """Return the path; or, for a missing `recipes/…` or `ds_configs/…`, the installed copy."""
    given = Path(path).expanduser()
    if not given.exists() and given.parts[:1] in (("recipes",), ("ds_configs",)):
        return shipped(given) if shipped(given).exists() else given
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
    if kind_of(name) is Mapping:
        return _mapping(_compose(text, where), where)
    return convert(text, kind_of(name), where)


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
        value = _plain(node, where)
        if name == "version":
            if value != str(_VERSION):
                raise MattekdError(f"{where} is {value}, and this release reads {_VERSION}.")
        elif value is None and _OPTIONS[name].default is None:
            values[name] = None
        elif kind_of(name) is Mapping:
            values[name] = _mapping(node, where)
        else:
            listed = name in LISTS and isinstance(value, list)
            values[name] = convert(
                ",".join(map(str, value)) if listed else value, kind_of(name), where
            )
    return values


def as_recipe(settings: Settings) -> str:
    return yaml.safe_dump({"version": _VERSION, **asdict(settings)}, sort_keys=False)


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    root = _compose(read_text(path), str(path))
    if not isinstance(root, yaml.MappingNode):
        raise MattekdError(f"{path} is not a recipe: it must hold lines of `setting: value`.")
    return root.value


def _compose(text: str, where: str) -> yaml.Node | None:
    # Nodes and not values, since YAML reads 1e-4 as text and `off` as false, and drops duplicates.
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise MattekdError(f"{where}{line} is not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise MattekdError(f"{where} is not valid YAML: {first_line(error)}.") from error


def _mapping(node: yaml.Node | None, where: str) -> dict[str, Any]:
    if not (isinstance(node, yaml.MappingNode) and node.value):
        raise MattekdError(f"{where} must map names to values, as in {{name: value}}.")
    return _plain(node, where)


def _plain(node: yaml.Node, where: str, depth: int = 0) -> Any:
    """Return dicts and lists, with text or None for every single value."""
    if depth > _DEEPEST:  # An alias may even contain itself.
        raise MattekdError(f"{where} is nested too deeply.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, where, depth + 1) for item in node.value]
    mapping = {}
    for key_node, value in node.value:
        key = convert(_plain(key_node, where, depth + 1), str, f"{where}: a key")
        if key in mapping:
            raise MattekdError(f"{where}: '{key}' is given twice.")
        mapping[key] = _plain(value, where, depth + 1)
    return mapping
