"""Pairs the items of two sequences in order, in bounded time."""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

MAX_CELLS = 250_000
"""How many pairs of items an alignment scores, unless it is given another bound."""

Pair = tuple[int, int]
Score = Callable[[int, int], float]
"""How well two items go together, by their indexes. Items that score 0 are never paired."""
_Chain = tuple[int, int, "_Chain | None"]
"""A choice of pairs: the last one, and then the choice before it."""


def align(rows: Sequence[int], columns: Sequence[int], score: Score, cells: int = MAX_CELLS) -> list[Pair]:
    """Return the pairs with the highest total score that keep both orders. Of equal choices, the earliest wins.

    If there are more than `cells` pairs to score, only those near the diagonal are considered.
    """
    if not rows or not columns:
        return []
    reach = len(columns) if len(rows) * len(columns) <= cells else max(cells, len(columns)) // len(rows) // 2
    # For each column, the best total that ends at or before it, and the choice that gives it.
    totals: list[float] = [0.0] * (len(columns) + 1)
    chains: list[_Chain | None] = [None] * (len(columns) + 1)
    filled = 0
    for place, row in enumerate(rows):
        middle = (2 * place + 1) * len(columns) // (2 * len(rows))
        start, end = max(0, middle - reach - 1), min(len(columns), middle + reach + 2)
        for column in range(filled + 1, end + 1):
            totals[column], chains[column] = totals[filled], chains[filled]
        filled = end
        diagonal = totals[start], chains[start]
        for column in range(start, end):
            above = totals[column + 1], chains[column + 1]
            best = above if above[0] > totals[column] else (totals[column], chains[column])
            if (gain := score(row, columns[column])) and diagonal[0] + gain > best[0] + 1e-9:
                best = diagonal[0] + gain, (row, columns[column], diagonal[1])
            totals[column + 1], chains[column + 1] = best
            diagonal = above
    return _pairs_of(chains[filled])


def align_keys(
    first: Sequence[Hashable], second: Sequence[Hashable], score: Score | None = None, cells: int = MAX_CELLS
) -> list[Pair]:
    """Like `align`, but quicker where most items are equal. Without `score`, only equal items are paired."""
    start = _shared_length(first, second)
    end = _shared_length(first[start:][::-1], second[start:][::-1])
    rows, columns = range(start, len(first) - end), range(start, len(second) - end)
    anchors = _anchors(first, second, rows, columns) if len(rows) * len(columns) > cells else []
    pairs, row, column = [(index, index) for index in range(start)], start, start
    for anchor in [*anchors, (rows.stop, columns.stop)]:
        between = range(row, anchor[0]), range(column, anchor[1])
        share = cells * sum(map(len, between)) // max(1, len(rows) + len(columns))
        pairs += align(*between, score or (lambda one, other: first[one] == second[other]), share)
        pairs.append(anchor)
        row, column = anchor[0] + 1, anchor[1] + 1
    return pairs[:-1] + [(rows.stop + index, columns.stop + index) for index in range(end)]


def _shared_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _anchors(first: Sequence[Hashable], second: Sequence[Hashable], rows: range, columns: range) -> list[Pair]:
    """Return the longest ordered choice of pairs among the items that each side has exactly once."""
    counts = Counter(first[row] for row in rows), Counter(second[column] for column in columns)
    places = {key: column for column in columns if counts[0][key := second[column]] == counts[1][key] == 1}
    ends: list[int] = []
    chains: list[_Chain] = []
    for row in (row for row in rows if first[row] in places):
        length = bisect.bisect(ends, column := places[first[row]])
        ends[length : length + 1] = [column]
        chains[length : length + 1] = [(row, column, chains[length - 1] if length else None)]
    return _pairs_of(chains[-1] if chains else None)


def _pairs_of(chain: _Chain | None) -> list[Pair]:
    pairs = []
    while chain:
        pairs.append(chain[:2])
        chain = chain[2]
    return pairs[::-1]
