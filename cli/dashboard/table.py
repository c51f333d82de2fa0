"""Filters, sorts and pages the table of rollouts."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from urllib.parse import urlencode

from .results import Row

PAGE_ROWS = 50
SORTS = ("ended", "task", "status", "reward", "turns", "tokens", "seconds")
FILTERS = ("text", "status", "cause", "stop", "min", "max")


def _number(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text)
    return None


class Table:
    """One page of the table. Its state is all in the URL's query, so that any view can be shared as a link."""

    def __init__(self, rows: Collection[Row], query: Mapping[str, str]) -> None:
        self.filters = {name: query[name] for name in FILTERS if query.get(name)}
        self.sort = query["sort"] if query.get("sort", "").removeprefix("-") in SORTS else "-ended"
        found = list(rows)
        for test in self._tests():
            found = list(filter(test, found))
        self.count, self.pages = len(found), max(1, -(-len(found) // PAGE_ROWS))
        page = query.get("page", "")[:9]
        self.page = min(max(1, int(page)), self.pages) if page.isdecimal() else 1
        self.rows = self._sorted(found)[(self.page - 1) * PAGE_ROWS :][:PAGE_ROWS]

    def link(self, **changes: object) -> str:
        return "?" + urlencode(self.filters | {"sort": self.sort} | changes)

    def _tests(self) -> list[Callable[[Row], bool]]:
        given, text = self.filters, self.filters.get("text", "").casefold()
        low, high = (_number(given.get(name, "")) for name in ("min", "max"))
        tests: list[Callable[[Row], bool]] = [
            lambda row, name=name: getattr(row, name) == given[name]
            for name in ("status", "cause", "stop")
            if name in given
        ]
        tests += [] if low is None else [lambda row: row.reward is not None and row.reward >= low]
        tests += [] if high is None else [lambda row: row.reward is not None and row.reward <= high]
        tests += [lambda row: text in f"{row.id}\n{row.task}\n{row.prompt}\n{row.outcome}".casefold()] if text else []
        return tests

    def _sorted(self, rows: list[Row]) -> list[Row]:
        column, descending = self.sort.removeprefix("-"), self.sort.startswith("-")
        if column == "task":
            # Pad numeric ids, so that task 9 sorts before task 10.
            return sorted(rows, key=lambda row: row.task.zfill(20 * row.task.isdecimal()) + row.id, reverse=descending)
        key = attrgetter(column)
        # A missing reward is not a low reward, so those rows come last in both directions.
        known, unknown = [row for row in rows if key(row) is not None], [row for row in rows if key(row) is None]
        return sorted(known, key=key, reverse=descending) + unknown
