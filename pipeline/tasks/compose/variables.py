"""Fills in a compose file's variables, by the rules of the Compose specification."""

import re
from collections.abc import Mapping
from typing import Any

_START = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{)", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.ASCII | re.DOTALL)
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*[=:][ \t]*(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))""", re.MULTILINE
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "$": "$$"}


class Variables:
    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self.unset: list[str] = []
        """The names that were read with no default and have no value, so that they gave an empty text."""
        self.required: list[str] = []
        """The names that have no value, and that the file says it cannot do without."""

    def fill(self, value: Any) -> Any:
        """Fill in each text within the value, but not the keys of tables. Raises ValueError."""
        if isinstance(value, dict):
            return {str(key): self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        return self._fill_text(value) if isinstance(value, str) else value

    def read_env_file(self, text: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for line in _ASSIGNMENT.finditer(text.replace("\r\n", "\n")):
            name, single, double, plain = line.groups()
            if double is not None:
                plain = re.sub(r"\\(.)", lambda it: _ESCAPES.get(it[1], it[1]), double)
            elif plain is not None:
                plain = plain.partition(" #")[0].strip()
            found[name] = single if plain is None else Variables(found | self.values).fill(plain)
        return found

    def _fill_text(self, text: str) -> str:
        filled, position = "", 0
        while start := _START.search(text, position):
            filled, position = filled + text[position : start.start()], start.end()
            if start[1] or start[2]:
                filled += start[1] or self._value(start[2])
                continue
            depth, end = 1, position
            while depth and end < len(text):
                depth, end = depth + {"{": 1, "}": -1}.get(text[end], 0), end + 1
            if depth or not (braced := _BRACED.fullmatch(text[position : end - 1])):
                raise ValueError(f"{text[:80]!r} has a ${{...}} that is not a variable; write $$ for a dollar sign")
            filled, position = filled + self._value(*braced.groups()), end
        return filled + text[position:]

    def _value(self, name: str, colon: str | None = None, operator: str | None = None, rest: str | None = None) -> str:
        is_set = bool(self.values.get(name)) if colon else name in self.values
        if operator == "+":
            return self._fill_text(rest or "") if is_set else ""
        if is_set:
            return self.values[name]
        if operator != "-":
            (self.required if operator else self.unset).append(name)
        return self._fill_text(rest or "") if operator == "-" else ""


def escaped(value: Any) -> Any:
    """Return the value in the form that the compose program reads back as it is."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
