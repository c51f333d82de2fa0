"""Fills in the worker's variables that a Harbor task refers to. It gets only those of `taskset.forward_env`."""

import re
from collections.abc import Container, Mapping

from ....schemas.harbor import INNER_VARIABLE, VARIABLE
from ...redaction import read_variable


def resolve(env: Mapping[str, str], allowed: Container[str]) -> dict[str, str]:
    """Return `env` with each value of the form `${NAME}` or `${NAME:-default}` filled in."""
    return {key: _value(it, allowed) if (it := VARIABLE.fullmatch(value)) else value for key, value in env.items()}


def fill(text: str, allowed: Container[str]) -> str:
    """Return the text with each such reference within it filled in."""
    return INNER_VARIABLE.sub(lambda reference: _value(reference, allowed), text)


def _value(reference: re.Match[str], allowed: Container[str]) -> str:
    name, default = reference.group("name", "default")
    return read_variable(name, "taskset.forward_env") if name in allowed else default or ""
