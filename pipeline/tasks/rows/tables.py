"""Reads rows from CSV and TSV files, as programs write them and as people save them."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ....configs.errors import list_names
from ....schemas.task import plain_name
from .base import MAX_COLUMNS, MAX_ROW_CHARACTERS, TOO_LONG, TOO_WIDE, BadRow, Layout, Row
from .text import open_text, read_lines

log = logging.getLogger(__name__)

HEADER_WITHIN_LINES = 50
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\n')
_PLAIN_QUOTES = "if the quotes in this file are only text, set taskset.quotes = false"
# A file is read more than once, and one warning is enough.
_warned_of: set[Path] = set()


@dataclass(frozen=True)
class _Start:
    """The line where a table may start, which is its header unless the config names the columns."""

    index: int
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_table(path: Path, layout: Layout) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = read_lines(file)
        top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
        start = _find_start(top, "\t,;" if ".tsv" in path.name.lower() else ",;\t", layout)
        records = _records(itertools.chain(top[start.index :], lines), start, layout, is_padded=_is_padded(top, start))
        header, needed = list(layout.columns or ()), 0
        for line, cells, text in records:
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = _header(cells, line)
                continue
            is_first, needed = not needed, needed or max(index for index, name in enumerate(header, 1) if name)
            if len(cells) < needed or any(map(str.strip, cells[len(header) :])):
                raise BadRow(line, _wrong_width(header, cells, text, layout))
            if layout.quotes is None and _looks_like_rows(text, start.separator, len(cells)):
                _doubt_the_quote(path, line, len(text), start.separator)
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            if any(len(cell) > len(name) + 20 or plain_name(cell) != plain_name(name) for name, cell in row.items()):
                yield line, row
            elif not (is_first and layout.columns):
                raise BadRow(line, "the header is repeated here; remove this line")


def _find_start(top: list[str], separators: str, layout: Layout) -> _Start:
    """Find the table among a file's first lines, below any title and comments."""
    starts: list[_Start] = []
    for index, line in enumerate(top):
        if not starts and (declared := _SEPARATOR_LINE.fullmatch(line)):
            separators = declared[1]
        elif line.strip(",;\t \n"):
            options = [_Start(index, it, next(csv.reader([line], delimiter=it))) for it in separators]
            starts.append(_best_split(options, layout))
            if len(starts) == 1 and len(starts[0].cells) > MAX_COLUMNS:
                raise BadRow(index + 1, TOO_WIDE)
    if not starts:
        return _Start(len(top), separators[0], [])
    if layout.columns:
        # A row must never be taken for a title, so only a comment that is too narrow to be a row is passed over.
        rows = (it for it in starts if not top[it.index].startswith("#") or len(it.cells) >= len(layout.columns))
        return next(rows, starts[0])

    def likeness(start: _Start) -> tuple[int, bool, bool]:
        return layout.count_wanted(start.cells[:MAX_COLUMNS]), not top[start.index].startswith("# "), start.width > 1

    best = max(starts, key=likeness)
    if layout.count_wanted(best.cells[:MAX_COLUMNS]):
        return best
    return next((it for it in starts if it.width > 1 and not top[it.index].startswith("# ")), starts[0])


def _best_split(options: list[_Start], layout: Layout) -> _Start:
    if layout.columns:
        # The usual separator of the file's type comes first. One column has no separator to go by.
        count = len(layout.columns)
        return next((it for it in options if len(it.cells) == count > 1), options[0])
    return max(options, key=lambda it: (layout.count_wanted(it.cells[:MAX_COLUMNS]), len(it.cells)))


def _is_padded(top: list[str], start: _Start) -> bool:
    """If the header has a space after a separator, such spaces are padding in every row. Otherwise they are data."""
    return bool(start.cells) and f"{start.separator} " in top[start.index]


def _records(
    lines: Iterator[str], start: _Start, layout: Layout, is_padded: bool
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each record's line number, its cells and the lines that it was read from."""
    text: list[str] = []
    line, size = start.index + 1, 0

    def keep(piece: str) -> str:
        nonlocal size
        text.append(piece)
        if (size := size + len(piece)) > MAX_ROW_CHARACTERS:
            raise BadRow(line, f"{TOO_LONG}. Or has a quote on this line no end? Then {_PLAIN_QUOTES}")
        return piece

    quoting = csv.QUOTE_NONE if layout.quotes is False else csv.QUOTE_MINIMAL
    padded = is_padded and not layout.columns
    reader = csv.reader(
        map(keep, lines), delimiter=start.separator, strict=True, skipinitialspace=padded, quoting=quoting
    )
    try:
        for cells in reader:
            yield line, cells, text
            line, size, text = line + len(text), 0, []
    except csv.Error as error:
        problem = (
            f'not valid CSV ({error}), because of a stray quote; write a quote in a cell as "" or, {_PLAIN_QUOTES}'
        )
        raise BadRow(line, problem) from None


def _header(cells: list[str], line: int) -> list[str]:
    if len(cells) > MAX_COLUMNS:
        raise BadRow(line, TOO_WIDE)
    header = [cell.strip() for cell in cells]
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            remedy = "rename one or, if the file has no header, name the columns in taskset.columns"
            raise BadRow(line, f"the column {name[:60]!r} appears twice; {remedy}")
    return header


def _wrong_width(header: list[str], cells: list[str], text: list[str], layout: Layout) -> str:
    source = "taskset.columns" if layout.columns else "the header"
    problem = f"the row has {len(cells)} cells, but {source} ({list_names(header)}) has {len(header)}"
    if len(text) > 1:
        return f"{problem}; a quote joins {len(text)} lines into this row: close it or, {_PLAIN_QUOTES}"
    no_header = "" if layout.columns else ", and a table with no header needs taskset.columns"
    return f"{problem}; a cell that contains the separator needs quotes{no_header}"


def _looks_like_rows(text: list[str], separator: str, width: int) -> bool:
    """Return whether a record of several lines would be one whole row a line, if its quotes were only text."""
    lines = [line for line in text if line.strip()]
    is_row = (line.count(separator) == width - 1 and not line.startswith(separator) for line in lines)
    return width > 1 and len(lines) > 1 and all(is_row)


def _doubt_the_quote(path: Path, line: int, count: int, separator: str) -> None:
    problem = (
        f"a quote joins {count} lines into one row, though each looks like a row of its own; {_PLAIN_QUOTES}, "
        "and if it is one row, set it to true"
    )
    if separator == "\t":
        raise BadRow(line, problem)
    # Prose is full of commas, so in a CSV file this also happens by chance.
    if path not in _warned_of:
        _warned_of.add(path)
        log.warning("%s, line %d: %s", path, line, problem)
