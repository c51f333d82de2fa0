"""Regular expressions that are compiled on first use."""

import re
from collections.abc import Callable
from typing import Any, cast


class _Lazy:
    def __init__(self, source: str, flags: int) -> None:
        self._arguments = source, flags

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(re.compile(*self._arguments), name))


def lazy_pattern(source: str, flags: int = 0) -> re.Pattern[str]:
    """Compiling all the patterns that read answers takes 50 ms, which every command and worker would pay on import."""
    return cast(re.Pattern[str], _Lazy(source, flags))


class Substitutions:
    """Patterns with their replacements. Each applies to the result of the one before."""

    def __init__(self, *steps: tuple[str, str | Callable[[re.Match[str]], str]]) -> None:
        self._steps = [(lazy_pattern(pattern), replacement) for pattern, replacement in steps]

    def apply(self, text: str) -> str:
        for pattern, replacement in self._steps:
            text = pattern.sub(replacement, text)
        return text
