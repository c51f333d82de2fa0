"""What the readers of all formats share."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ....schemas.task import plain_name

MAX_ROW_CHARACTERS = 8 * 2**20
MAX_COLUMNS = 10_000
TOO_LONG = "the row is over the limit of 8 MiB; keep large data outside the task file"
TOO_WIDE = f"there are more than {MAX_COLUMNS:,} columns; is it the right file, and is each row on a line of its own?"
# The parser of traces takes about twice this depth.
MAX_DEPTH = 100
TOO_DEEP = f"the row is nested too deeply, past {MAX_DEPTH} levels; store such a value as text"

Row = dict[str, Any]


class BadRow(Exception):
    def __init__(self, number: int, problem: str) -> None:
        """`number` is the line in a text file, and the row, counted from 1, in any other."""
        self.number, self.problem = number, problem


@dataclass(frozen=True)
class Layout:
    """What the config says about a task file. `rows`, `columns` and `quotes` are the keys of `[taskset]`."""

    wanted: frozenset[str] = frozenset()
    """The columns that the config uses. They show where in a file the header or the rows are."""
    optional: frozenset[str] = frozenset()
    """The columns that are used if the file has them."""
    rows: str | None = None
    columns: tuple[str, ...] | None = None
    quotes: bool | None = None

    def count_wanted(self, names: Iterable[str]) -> int:
        plain = set(map(plain_name, names))
        return sum(plain_name(name) in plain for name in self.wanted)


def is_too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def respell(row: Row, wanted: frozenset[str]) -> Row:
    """Rename each column that differs from a wanted one only in case, spaces, hyphens or underscores."""
    names = _respelled(tuple(row), wanted)
    return dict(zip(names, row.values(), strict=True)) if names else row


@lru_cache(maxsize=64)
def _respelled(names: tuple[str, ...], wanted: frozenset[str]) -> tuple[str, ...] | None:
    changes = {}
    for name in sorted(wanted.difference(names)):
        near = [other for other in names if other not in wanted and plain_name(other) == plain_name(name)]
        if len(near) > 1:
            raise ValueError(f"both {near[0]!r} and {near[1]!r} could be the column {name!r}; rename one")
        changes |= dict.fromkeys(near, name)
    return tuple(changes.get(name, name) for name in names) if changes else None
