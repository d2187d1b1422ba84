"""Recipes: settings in YAML, under the names of their flags."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

import mattekd
from mattekd.config.settings import TYPES, Settings, spread_lr
from mattekd.config.values import convert
from mattekd.errors import MattekdError, first_line, suggestion
from mattekd.paths import user_path

_VERSION = 1
_MOST_BYTES = 256 * 1024
_MOST_VALUES = 50_000
_MOST_LEVELS = 8


def shipped(path: str | Path) -> Path:
    """Return the installed copy of a file under `recipes/` or `ds_configs/`."""
    return Path(mattekd.__file__).parent / path


def locate(path: str | Path) -> Path:
    """Return the path; or, for a missing `recipes/…` or `ds_configs/…`, the installed copy."""
    given = user_path(path)
    if not given.exists() and given.parts[:1] in (("recipes",), ("ds_configs",)):
        return shipped(given) if shipped(given).exists() else given
    return given


def read_text(path: Path) -> str:
    """Read a settings file in any of the encodings that editors save."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise MattekdError(f"{path} is over {_MOST_BYTES // 1024} KiB, too large for settings.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise MattekdError(f"Cannot read {path}: {first_line(error)}.") from error
    except UnicodeError as error:
        raise MattekdError(f"{path} is not UTF-8 text.") from error


def read_mapping(text: str, where: str) -> Any:
    """Read the YAML that a flag gives on one line."""
    return _plain(_compose(text, where), where, count()) or {}


def read_recipe(path: Path) -> dict[str, Any]:
    """Return the settings that a recipe gives."""
    root = _compose(read_text(path), str(path))
    if not isinstance(root, yaml.MappingNode):
        raise MattekdError(f"{path} is not a recipe: it must hold lines of `setting: value`.")
    values: dict[str, Any] = {}
    counter = count()
    for key_node, node in root.value:
        line = f"{path}, line {key_node.start_mark.line + 1}"
        key = str(_plain(key_node, line, counter))
        name, where = re.sub(r"[- ]", "_", key.lstrip("-")), f"{line}: '{key:.80}'"
        if name not in TYPES and name != "version":
            raise MattekdError(f"{where} is not a setting.{suggestion(name.lower(), TYPES)}")
        if name in values:
            raise MattekdError(f"{where} is given twice.")
        values[name] = convert(_plain(node, where, counter), TYPES.get(name, int), where)
        if name == "version" and values[name] != _VERSION:
            raise MattekdError(f"{where} is {values[name]}, and this release reads {_VERSION}.")
    values.pop("version", None)
    return spread_lr(values)


def as_recipe(settings: Settings | dict[str, Any]) -> str:
    return yaml.safe_dump({"version": _VERSION, **to_jsonable_python(settings)}, sort_keys=False)


def _compose(text: str, where: str) -> yaml.Node | None:
    # Nodes and not values, since YAML reads 1e-4 as text and `off` as false, and drops duplicates.
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It holds a no-break space: type a plain one." if "\N{NBSP}" in text else ""
        raise MattekdError(f"{where}{line} is not valid YAML: {error.problem}.{hint}") from error
    except RecursionError:
        raise MattekdError(f"{where} is nested more than {_MOST_LEVELS} levels deep.") from None
    except yaml.YAMLError as error:
        raise MattekdError(f"{where} is not valid YAML: {first_line(error)}.") from error


def _plain(node: yaml.Node | None, where: str, counter: Iterator[int], depth: int = 0) -> Any:
    """Return dicts and lists, with text or None for every single value."""
    if depth > _MOST_LEVELS:  # An alias may even contain itself.
        raise MattekdError(f"{where} is nested more than {_MOST_LEVELS} levels deep.")
    if next(counter) > _MOST_VALUES:
        raise MattekdError(f"{where} has over {_MOST_VALUES} values, with its aliases written out.")
    if node is None or isinstance(node, yaml.ScalarNode):
        return None if node is None or node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, where, counter, depth + 1) for item in node.value]
    mapping = {}
    for pair in node.value:
        key, value = (_plain(each, where, counter, depth + 1) for each in pair)
        if convert(key, str, f"{where}: a key") in mapping:
            raise MattekdError(f"{where}: '{key}' is given twice.")
        mapping[key] = value
    return convert(mapping.pop("<<", {}), dict, f"{where}: <<") | mapping  # YAML's merge key.
