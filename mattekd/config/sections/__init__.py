"""The settings, one file for each section of `--help`."""

from dataclasses import dataclass, field, fields
from typing import Any, dataclass_transform

from pydantic import ConfigDict, TypeAdapter

from mattekd.config.values import convert


def flag(name: str) -> str:
    """Return a setting's flag."""
    return "--deepspeed_config" if name == "deepspeed_config" else f"--{name.replace('_', '-')}"


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Section:
    """A frozen dataclass of settings, whose docstring is their heading.

    A field's annotation parses and checks its value, and the docstring under it is its help.
    """

    __pydantic_config__ = ConfigDict(use_attribute_docstrings=True)

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value = convert(getattr(self, each.name), each.type, flag(each.name))
            object.__setattr__(self, each.name, value)

    @classmethod
    def describe(cls) -> dict[str, dict[str, Any]]:
        """Return each setting's JSON schema: its type, default, limits and description."""
        schemas = TypeAdapter(cls).json_schema()["properties"]
        # Of a union, the widest member stands last, before None.
        return {name: each.get("anyOf", [{}, {}])[-2] | each for name, each in schemas.items()}
