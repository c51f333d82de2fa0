"""Errors for bad input. This module imports no model, so that light commands start quickly."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad input from the user. The message names the cause and the remedy."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a word that is not among the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(choices)}"
