"""Filters, sorts and pages the table of rollouts."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import attrgetter
from urllib.parse import urlencode

from ...pipeline.results.error_causes import OTHER_ID, CauseCount
from ...pipeline.results.findings import Finding
from ..formatting import number
from .results import Results, Row

PAGE_ROWS = 50
SORTS = ("ended", "task", "status", "reward", "turns", "tokens", "seconds")
FILTERS = ("text", "status", "cause", "stop", "min", "max", "flagged")


@functools.lru_cache(4096)
def _as_shown(reward: float) -> float:
    return float(number(reward).replace(",", ""))


class Table:
    """One page of the table. Its state is all in the URL's query, so that any view can be shared as a link."""

    def __init__(
        self,
        results: Results,
        query: Mapping[str, str],
        causes: Collection[CauseCount],
        flagged: Mapping[str, Mapping[str, Finding]],
    ) -> None:
        """`flagged` has the findings that flag a result, by scan and by rollout."""
        self.filters = {name: value for name in FILTERS if (value := query.get(name, "").strip())}
        self.sort = query["sort"] if query.get("sort", "").removeprefix("-") in SORTS else "-ended"
        self.problems: list[str] = []
        self._named_causes, self._flagged = {it.cause.id for it in causes}, flagged
        found = list(results.by_task if self.sort.endswith("task") else results.rows.values())
        for test in self._tests():
            found = list(filter(test, found))
        self.count, self.pages = len(found), max(1, -(-len(found) // PAGE_ROWS))
        page = query.get("page", "")[:9]
        self.page = min(max(1, int(page)), self.pages) if page.isdecimal() else 1
        self.rows = self._sorted(found)[(self.page - 1) * PAGE_ROWS :][:PAGE_ROWS]

    def link(self, **changes: object) -> str:
        return "?" + urlencode(self.filters | {"sort": self.sort} | changes)

    def _tests(self) -> Iterator[Callable[[Row], bool]]:
        given = self.filters
        for name in given.keys() & {"status", "stop"}:
            yield lambda row, name=name: getattr(row, name) == given[name]
        if cause := given.get("cause"):
            yield lambda row: cause == row.cause or self._has_cause(row, cause)
        if scan := given.get("flagged"):
            self.problems += [] if scan in self._flagged else [f"This run has no scan {scan!r}."]
            yield lambda row: row.id in self._flagged.get(scan, ())
        # A reward that is shown as 0.333 may be a little more or less, and a bound of 0.333 must still find it.
        if (low := self._bound("min")) is not None:
            yield lambda row: row.reward is not None and (row.reward >= low or _as_shown(row.reward) == low)
        if (high := self._bound("max")) is not None:
            yield lambda row: row.reward is not None and (row.reward <= high or _as_shown(row.reward) == high)
        if text := given.get("text", "").casefold():
            yield lambda row: text in f"{row.id}\n{row.task}\n{row.prompt}\n{row.outcome}".casefold()

    def _has_cause(self, row: Row, cause: str) -> bool:
        if not row.failure:
            return False
        return row.failure.id not in self._named_causes if cause == OTHER_ID else row.failure.id == cause

    def _bound(self, name: str) -> float | None:
        if text := self.filters.get(name):
            with contextlib.suppress(ValueError):
                if not math.isnan(bound := float(text)):
                    return bound
            self.problems.append(f"The table is not filtered by {name}={text}, which is not a number.")
        return None

    def _sorted(self, rows: list[Row]) -> list[Row]:
        column, descending = self.sort.removeprefix("-"), self.sort.startswith("-")
        if column == "task":
            return rows[::-1] if descending else rows
        key = attrgetter(column)
        # A missing reward is not a low reward, so those rows come last in both directions.
        known, unknown = [row for row in rows if key(row) is not None], [row for row in rows if key(row) is None]
        return sorted(known, key=key, reverse=descending) + unknown
