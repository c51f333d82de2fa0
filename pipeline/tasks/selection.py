"""Chooses among tasks by `include`, `exclude`, `where`, `shuffle` and `limit`, in that order."""

import hashlib
import heapq
import itertools
import operator
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, Self

from ...configs.errors import UsageError
from ...configs.taskset import TasksetConfig
from .id_patterns import IdPatterns
from .rows.base import Row
from .templates import Expression

SELECTION_KEYS = ("include", "exclude", "where", "shuffle")
_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*")
_BOOLEANS = {"true": True, "false": False}


class Candidate(NamedTuple):
    """A task that has an id, but has not yet been built or checked."""

    id: str
    row: Row
    place: Any
    """Where it was read from."""


def _by_value(operation: Callable[[Any, Any], Any]) -> Callable[["_Cell", Any], Any]:
    def method(cell: "_Cell", other: Any) -> Any:
        if isinstance(other, _Cell):
            return operation(cell.meaning, other.meaning)
        return operation(cell.meaning if isinstance(other, int | float) else str(cell), other)

    return method


class _Cell(str):
    """Text that spells a number or a boolean, and acts as that value when it meets a number.

    A CSV file has only text, and `level == 4` must choose the same rows there as in a JSON file.
    """

    meaning: float

    def __bool__(self) -> bool:
        return bool(self.meaning)

    @classmethod
    def of(cls, value: Any) -> Self | Any:
        if not isinstance(value, str) or len(value) > 40:
            return value
        meaning = float(value) if _NUMBER.fullmatch(value) else _BOOLEANS.get(value.strip().lower())
        if meaning is None:
            return value
        cell = cls(value)
        cell.meaning = meaning
        return cell


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(_Cell, f"__{_name}__", _by_value(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(_Cell, f"__r{_name}__", _by_value(lambda cell, other, name=_name: getattr(operator, name)(other, cell)))


class Selection:
    def __init__(self, config: TasksetConfig) -> None:
        self._config = config
        self.where = Expression("where", config.where) if config.where else None

    def choose(
        self, candidates: Iterable[Candidate], row_of: Callable[[Candidate], Row | None] = operator.attrgetter("row")
    ) -> Iterator[Candidate]:
        """Yield the chosen tasks, reading no further than is needed. Raises UsageError.

        `row_of` is called only for the tasks that `where` has to judge. If it gives None, the task is not chosen.
        """
        config, rest = self._config, iter(candidates)
        include = IdPatterns(config.include or (), "taskset.include")
        exclude = IdPatterns(config.exclude or (), "taskset.exclude")
        any_read = any_chosen = False

        def is_named(candidate: Candidate) -> bool:
            nonlocal any_read
            any_read, included, excluded = True, include.matches(candidate.id), exclude.matches(candidate.id)
            return (included or not config.include) and not excluded

        chosen = filter(is_named, rest)
        if where := self.where:
            chosen = (it for it in chosen if (row := row_of(it)) is not None and _meets(where, it, row))
        if config.shuffle is not None:
            chosen = _shuffled(chosen, config.shuffle, config.limit)
        for candidate in itertools.islice(chosen, config.limit):
            any_chosen = True
            yield candidate
        # A pattern is no mistake if it matches only past the limit.
        while (include.unmatched or exclude.unmatched) and (candidate := next(rest, None)):
            is_named(candidate)
        if any_read:
            include.require_matches()
            exclude.require_matches()
        if any_read and not any_chosen:
            keys = " and ".join(f"taskset.{key}" for key in ("include", "exclude", "where") if getattr(config, key))
            raise UsageError(f"no task of {config.path} is left after {keys}; choose at least one")


def _meets(condition: Expression, candidate: Candidate, row: Row) -> bool:
    try:
        return bool(_Cell.of(condition.render({name: _Cell.of(it) for name, it in row.items()}, candidate.id)))
    except ValueError as error:
        raise UsageError(f"{candidate.place}: {error}") from None


def _shuffled(candidates: Iterable[Candidate], seed: int, limit: int | None) -> Iterator[Candidate]:
    """Order the tasks by a hash of the seed and the id, on disk.

    So the order is the same on every machine, and a higher limit or a longer file keeps the order of those chosen.
    """
    lowest: list[int] = []  # The ranks that are within the limit so far, negated, since heapq keeps its least on top.
    with closing(sqlite3.connect("", check_same_thread=False)) as db:
        db.execute("CREATE TABLE tasks (rank, task)")
        db.execute("CREATE INDEX ranks ON tasks (rank)")
        for candidate in candidates:
            digest = hashlib.sha256(f"{seed} {candidate.id}".encode(errors="surrogatepass")).digest()
            rank = int.from_bytes(digest[:7])
            if limit and len(lowest) < limit:
                heapq.heappush(lowest, -rank)
            elif limit and heapq.heappushpop(lowest, -rank) == -rank:
                continue
            db.execute("INSERT INTO tasks VALUES (?, ?)", (rank, pickle.dumps(candidate)))
        yield from (pickle.loads(task) for (task,) in db.execute("SELECT task FROM tasks ORDER BY rank"))
