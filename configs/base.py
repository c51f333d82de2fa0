"""The base classes and field types that all config models share."""

import re
from functools import partial
from operator import is_
from types import UnionType
from typing import Annotated, Any, ClassVar, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from .errors import UsageError, suggest

T = TypeVar("T")


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


Omitted = Annotated[T | None, Field(exclude_if=partial(is_, None))]
"""An optional field that is left out of the JSON when unset, since verifiers refuses some nulls."""

_NAME = r"[A-Za-z0-9_-]{1,100}", "use 1 to 100 letters, digits, '_' or '-'"
Name = Annotated[str, _matching(*_NAME)]
VariableName = Annotated[
    str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "give the name of an environment variable, such as MY_KEY, not its value")
]
Seconds = Annotated[float, Field(gt=0)]
Dollars = Annotated[float, Field(gt=0)]


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME[0], name):
        raise UsageError(f"{name!r:.120} is not valid as {what}; {_NAME[1]}")
    return name


def _is_number(annotation: Any) -> bool:
    is_wrapper = get_origin(annotation) in (Annotated, Union, UnionType)
    return annotation in (int, float) or (is_wrapper and any(map(_is_number, get_args(annotation))))


class Config(BaseModel):
    """A strict table: an unknown key is an error that names the nearest valid one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, defer_build=True)
    misplaced: ClassVar[dict[str, str]] = {}
    """Hints for keys that people put in this table but that belong in another."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if cls.model_config.get("extra") != "forbid" or not isinstance(data, dict):
            return data
        errors = [
            InitErrorDetails(
                type=PydanticCustomError(
                    "extra_forbidden",
                    "unknown key; {hint}",
                    {"hint": cls.misplaced.get(key) or suggest(key, cls.model_fields)},
                ),
                loc=(key,),
                input=None,
            )
            for key in data
            if key not in cls.model_fields
        ]
        if errors:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return data

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, data: Any) -> Any:
        """pydantic would read `true` as 1."""
        for key, value in data.items() if isinstance(data, dict) and cls.model_config.get("extra") == "forbid" else ():
            if isinstance(value, bool) and key in cls.model_fields and _is_number(cls.model_fields[key].annotation):
                raise ValueError(f"{key} takes a number, not true or false")
        return data


class Loose(Config):
    """A table that accepts unknown keys, and keeps them in `model_extra`."""

    model_config = ConfigDict(extra="allow")
