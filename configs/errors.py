"""Errors for bad input. This module imports no model, so that light commands start quickly."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class UsageError(Exception):
    """Bad input from the user. The message names the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a word that is not among the choices: the nearest choice, or else the whole list."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(choices)}"


def list_names(names: Iterable[str]) -> str:
    """Join names from a file into one short line for a message."""
    text = " ".join(", ".join(name[:100] for name in names).split())
    return text if len(text) <= 300 else f"{text[:300]}..."


def describe(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's errors, one a line, each prefixed with its dotted key."""
    lines = []
    for error in errors:
        message = "this key is required" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
        if error["type"] in ("model_type", "dict_type"):
            message = "this must be a table of keys and values"
        lines.append(f"{dotted_key(error)}: {message}".removeprefix(": "))
    return "\n  ".join(lines)


def dotted_key(error: Mapping[str, Any]) -> str:
    return ".".join(map(str, error["loc"]))
