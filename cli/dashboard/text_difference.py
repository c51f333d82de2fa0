"""Marks what differs between two texts: first the lines, and then the words within the lines that differ."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from ...pipeline.results.alignment import align_keys

CONTEXT_CHARACTERS = 160
CHANGED_CHARACTERS = 2000
MAX_PIECES = 400
LEAST_COMPARED_CHARACTERS = 1000
_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)


class Piece(NamedTuple):
    kind: Literal["same", "changed", "left-out"]
    text: str


_Span = tuple[bool, str, str]
"""Whether a stretch is equal on both sides, and its text on each."""


def text_difference(first: str, second: str, cells: int) -> tuple[list[Piece], list[Piece]]:
    """Return each text in pieces, with long stretches cut short. About `cells` pairs of tokens are compared."""
    if first == second:
        pieces = _shortened("same", first) if first else []
        return pieces, pieces
    # Only the start of what differs is compared, so that the time does not grow with the texts.
    compared = max(LEAST_COMPARED_CHARACTERS, cells // 2)
    start = _shared_words(first, second)
    end = _shared_words(first[start:][::-1], second[start:][::-1])
    middles = [text[start : len(text) - end] for text in (first, second)]
    lines = [middle[:compared].splitlines(keepends=True) for middle in middles]
    blocks = list(_spans(lines[0], lines[1], cells // 2))
    spans: list[_Span] = [(True, first[:start], second[:start])]
    for is_equal, one, other in blocks:
        spans += [(True, one, other)] if is_equal else _word_spans(one, other, cells // len(blocks))
    rests = [middle[compared:] for middle in middles]
    spans += [
        (rests[0] == rests[1], rests[0], rests[1]),
        (True, first[len(first) - end :], second[len(second) - end :]),
    ]
    return _pieces([(it[0], it[1]) for it in spans if it[1]]), _pieces([(it[0], it[2]) for it in spans if it[2]])


def _shared_words(first: str, second: str) -> int:
    """Return the length of the start that the texts share, without a word that goes on differently."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    if any(text[length : length + 1].isalnum() for text in (first, second)):
        while length and first[length - 1].isalnum():
            length -= 1
    return length


def _word_spans(first: str, second: str, cells: int) -> Iterator[_Span]:
    for is_equal, one, other in _spans(_WORD.findall(first), _WORD.findall(second), cells):
        # Spaces that match between two changes would cut one change into many.
        yield is_equal and not one.isspace(), one, other


def _spans(first: Sequence[str], second: Sequence[str], cells: int) -> Iterator[_Span]:
    row = column = 0
    same: list[str] = []
    for next_row, next_column in [*align_keys(first, second, cells=cells), (len(first), len(second))]:
        if next_row > row or next_column > column:
            yield from [(True, "".join(same), "".join(same))] if same else []
            yield False, "".join(first[row:next_row]), "".join(second[column:next_column])
            same = []
        same += first[next_row : next_row + 1]
        row, column = next_row + 1, next_column + 1
    yield from [(True, "".join(same), "".join(same))] if same else []


def _pieces(spans: list[tuple[bool, str]]) -> list[Piece]:
    pieces: list[Piece] = []
    runs = [(is_equal, "".join(text for _, text in run)) for is_equal, run in itertools.groupby(spans, itemgetter(0))]
    for is_equal, text in runs[:MAX_PIECES]:
        pieces += _shortened("same" if is_equal else "changed", text)
    if rest := sum(len(text) for _, text in runs[MAX_PIECES:]):
        pieces.append(Piece("left-out", f"{rest:,} more characters"))
    return pieces


def _shortened(kind: Literal["same", "changed"], text: str) -> list[Piece]:
    kept = CONTEXT_CHARACTERS if kind == "same" else CHANGED_CHARACTERS
    if len(text) <= 3 * kept:
        return [Piece(kind, text)]
    note = f"{len(text) - 2 * kept:,} {'equal' if kind == 'same' else 'more'} characters"
    return [Piece(kind, text[:kept]), Piece("left-out", note), Piece(kind, text[-kept:])]
