"""Aligns the steps of two rollouts, and says which of them differ."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ...pipeline.results.alignment import align_keys
from ...schemas.trace import WireTrace
from .compared_steps import Item, items_of
from .text_difference import Piece, text_difference

CHANGES_PER_PAGE = 200
TEXT_CELLS = 600_000
"""How many pairs of lines or words a page compares in all."""
MAX_CELLS_PER_TEXT = 100_000


class Field(NamedTuple):
    name: str
    differs: bool
    sides: tuple[list[Piece], list[Piece]]


@dataclass(eq=False)
class Row:
    first: Item | None
    second: Item | None
    number: int

    @cached_property
    def state(self) -> Literal["same", "same but for ids", "changed"]:
        if not self.first or not self.second or self.first.key != self.second.key:
            return "changed"
        return "same" if self.first.fields == self.second.fields else "same but for ids"

    @property
    def item(self) -> Item:
        item = self.first or self.second
        assert item
        return item

    def fields(self, cells: int) -> Iterator[Field]:
        sides = [(it.fields, it.masked) if it else ({}, {}) for it in (self.first, self.second)]
        (one, one_masked), (other, other_masked) = sides
        for name in one | other:
            differs = one_masked.get(name) != other_masked.get(name)
            yield Field(name, differs, text_difference(one.get(name, ""), other.get(name, ""), cells))


class Difference:
    """The rows of two rollouts' primary seats. A page has those around CHANGES_PER_PAGE of the changes."""

    def __init__(self, first: WireTrace, second: WireTrace, page: int = 1) -> None:
        self.rows = [Row(*pair, number) for number, pair in enumerate(_paired(*items_of(first, second)), 1)]
        self.changes = [row for row in self.rows if row.state == "changed"]
        self.first_call = next((row for row in self.changes if row.item.kind == "tool"), None)
        self.pages = max(1, -(-len(self.changes) // CHANGES_PER_PAGE))
        self.page = max(1, min(page, self.pages))
        starts = [0, *(row.number - 1 for row in self.changes[CHANGES_PER_PAGE::CHANGES_PER_PAGE]), len(self.rows)]
        shown = self.rows[starts[self.page - 1] : starts[self.page]]
        changes = [row for row in shown if row.state == "changed"]
        compared = changes + [row for row in shown if row.state == "same but for ids"][:CHANGES_PER_PAGE]
        texts = sum(len(row.item.fields) for row in compared if row.first and row.second)
        cells = min(MAX_CELLS_PER_TEXT, TEXT_CELLS // max(1, texts))
        self.fields = {row: list(row.fields(cells)) for row in compared}
        runs = itertools.groupby(shown, lambda row: (row.state == "changed", row.item.kind == "turn"))
        self.runs = [list(run) for _, run in runs]
        """The page's rows, in runs that all differ or are all the same. A turn's heading is apart, to stay in view."""

    def page_of(self, row: Row) -> int:
        return self.changes.index(row) // CHANGES_PER_PAGE + 1


def _paired(first: list[Item], second: list[Item]) -> Iterator[tuple[Item | None, Item | None]]:
    numbers: dict[tuple[str, ...], int] = {}
    keys = [[numbers.setdefault(item.key, len(numbers)) for item in items] for items in (first, second)]

    def score(row: int, column: int) -> float:
        one, other = first[row], second[column]
        if keys[0][row] == keys[1][column]:
            return 10 if one.kind == "turn" else 3
        if one.kind != other.kind or one.kind == "turn":
            return 0
        shared = len(one.words & other.words)
        return 0.1 + 0.3 * (one.label == other.label) + 2 * shared / max(1, len(one.words) + len(other.words) - shared)

    row = column = 0
    for next_row, next_column in [*align_keys(keys[0], keys[1], score), (len(first), len(second))]:
        yield from ((item, None) for item in first[row:next_row])
        yield from ((None, item) for item in second[column:next_column])
        if next_row < len(first):
            yield first[next_row], second[next_column]
        row, column = next_row + 1, next_column + 1
