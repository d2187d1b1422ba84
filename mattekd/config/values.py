"""The types of settings, and reading what a flag or a recipe gives as one of them."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PosixPath
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

from mattekd.errors import MattekdError, suggestion
from mattekd.paths import user_path

_T = TypeVar("_T")


def split_list(value: Any, separator: str = r"[,\s]") -> Any:
    """Split text at commas or spaces, and make a list of any other single value."""
    if isinstance(value, str):
        return [word for word in re.split(separator, value) if word.strip()]
    return value if isinstance(value, list | tuple) else [value]


def argument(*names: str, **options: Any) -> Any:
    """Annotate a field with what `add_argument` needs beyond its type, such as another name."""
    return Field(json_schema_extra={"argparse": {"names": [*names], **options}})


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class JsonPath(PosixPath):
    """A path that keeps what was read from it, so that a run sees one version of the file."""

    content: dict[str, Any] | None = None

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, handler: Any) -> Any:
        def keep(value: Any, validate: Any) -> Any:
            return value if isinstance(value, cls) else cls(validate(value))

        return handler.generate_schema(Annotated[UserPath, WrapValidator(keep)])


Whole = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Few = Annotated[int, Field(ge=1, le=100_000)]
"""A count of things that are held in memory together."""
Amount = Annotated[float, Field(ge=0, le=10**9)]
Positive = Annotated[float, Field(gt=0, le=10**9)]
Share = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, Field(pattern=r"^[\w-]+$")]
Text = Annotated[str, BeforeValidator(str)]
Size = Annotated[tuple[Count, Count], argument(nargs=2)]
UserPath = Annotated[Path, BeforeValidator(_as_text), AfterValidator(user_path)]
File = Annotated[UserPath, argument(metavar="FILE")]
Folder = Annotated[UserPath, argument(metavar="FOLDER")]
Several = Annotated[tuple[_T, ...], Field(min_length=1), BeforeValidator(split_list)]

# By the start of pydantic's name for the error.
_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string_type": "some text",
    "string_pattern": "made of letters, digits, _ and -",
    "path": "a path",
    "dict": "a mapping, as in {{name: value}}",
    "literal": "{expected}",
    "greater_than_equal": "at least {ge:.10g}",
    "greater_than": "above {gt:.10g}",
    "less_than_equal": "at most {le:.10g}",
    "less_than": "below {lt:.10g}",
    "too_long": "a list of at most {max_length}",
}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"arbitrary_types_allowed": True})


def convert(value: Any, kind: Any, where: str) -> Any:
    """Return the value as the annotation `kind` describes it, or say that `where` is wrong."""
    if isinstance(value, str) and not value.strip():
        raise MattekdError(f"{where} is empty.")
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise MattekdError(f"{where} {_complaint(error.errors()[0])}") from None


def _complaint(problem: Mapping[str, Any]) -> str:
    kind, given, context = problem["type"], problem["input"], problem.get("ctx", {})
    if given is None or kind == "too_short":
        return "is empty."
    expected = next((text for start, text in _EXPECTED.items() if kind.startswith(start)), None)
    if expected is None:
        return f"is wrong: {problem['msg']}."
    if isinstance(given, list | dict) and kind not in ("dict_type", "too_long"):
        return "takes a single value."
    nearest = suggestion(str(given), re.findall("'(.+?)'", context.get("expected", "")))
    return f"must be {expected.format(**context)}, not '{given!s:.80}'.{nearest}"
