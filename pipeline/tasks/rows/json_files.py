"""Reads rows from JSON: one object a line, an array, or an object that holds the rows under a key or by their ids."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....configs.errors import list_names
from .base import MAX_COLUMNS, TOO_DEEP, TOO_WIDE, BadRow, Layout, Row, is_too_deep
from .json_scanner import JsonScanner, decode_value
from .text import open_text, read_lines

Rows = Iterator[tuple[int, Row]]


@dataclass
class _Outline:
    """The shape of a file's first object."""

    keys: list[str] = field(default_factory=list)
    """Its first keys."""
    lists: dict[str, list[str]] = field(default_factory=dict)
    """The keys that hold a list of objects, each with the keys of the first of those."""
    inner_keys: list[str] | None = None
    """If all its values are objects, the keys of the first."""
    is_alone: bool = True


def read_json(path: Path, layout: Layout) -> Rows:
    with open_text(path) as file:
        scanner = JsonScanner(file)
        if layout.rows:
            yield from _rows_under(scanner, layout.rows)
            if scanner.peek():
                raise BadRow(scanner.line, "text follows the object; taskset.rows is for a file that is one object")
            return
        if scanner.peek() == "[":
            yield from _array_rows(scanner)
            if scanner.peek():
                raise BadRow(scanner.line, "text follows the array; write one array of objects, or one object a line")
            return
        outline = _outline(scanner) if scanner.peek() == "{" else _Outline(is_alone=False)
    with open_text(path) as file:
        if outline.is_alone:
            yield from _object_rows(JsonScanner(file), outline, layout, is_lines=".json" not in path.suffixes)
            return
        for number, line in enumerate(read_lines(file), 1):
            if text := line.strip():
                row, end = decode_value(text, 0, number)
                if end < len(text):
                    problem = f"{text[end:][:20]!r} follows the object; write one object a line, and no more"
                    raise BadRow(number, problem)
                yield number, _as_row(row, number)


def _as_row(value: Any, line: int) -> Row:
    if not isinstance(value, dict):
        raise BadRow(line, 'a row must be a JSON object, such as {"prompt": "..."}')
    if len(value) > MAX_COLUMNS:
        raise BadRow(line, TOO_WIDE)
    if is_too_deep(value):
        raise BadRow(line, TOO_DEEP)
    return value


def _next_row(scanner: JsonScanner) -> tuple[int, Row]:
    scanner.peek()
    line = scanner.line
    return line, _as_row(scanner.value(), line)


def _array_rows(scanner: JsonScanner) -> Rows:
    return (_next_row(scanner) for _ in scanner.items())


def _rows_by_id(scanner: JsonScanner) -> Rows:
    for key in scanner.members():
        line, row = _next_row(scanner)
        yield line, {"id": key} | row


def _skip(scanner: JsonScanner) -> Any:
    """Pass over a value. Return it or, since a list may be too long to hold, a list of only its first item."""
    if scanner.peek() != "[":
        return scanner.value()
    items = (scanner.value() for _ in scanner.items())
    first = list(itertools.islice(items, 1))
    for _ in items:
        pass
    return first


def _outline(scanner: JsonScanner) -> _Outline:
    outline, all_objects = _Outline(), True
    for key in scanner.members():
        value = _skip(scanner)
        all_objects &= isinstance(value, dict)
        if all_objects and not outline.keys:
            outline.inner_keys = list(value)
        if len(outline.keys) < MAX_COLUMNS:
            outline.keys.append(key)
            if isinstance(value, list) and value and isinstance(value[0], dict):
                outline.lists[key] = list(value[0])
    outline.inner_keys = outline.inner_keys if all_objects else None
    outline.is_alone = not scanner.peek()
    return outline


def _object_rows(scanner: JsonScanner, outline: _Outline, layout: Layout, is_lines: bool) -> Rows:
    """Read a file that is one object. It is a task itself if it has the columns that the config uses."""
    own = layout.count_wanted(outline.keys)
    better = [key for key, columns in outline.lists.items() if layout.count_wanted(columns) > own]
    # Where no column that the config uses is found, the likeliest rows make for the most helpful error.
    holders = better or ([] if is_lines or own or not layout.wanted else list(outline.lists))
    if len(holders) > 1:
        raise BadRow(1, f"there are rows under several keys ({list_names(holders)}); name one in taskset.rows")
    if holders:
        yield from _rows_under(scanner, holders[0])
    elif outline.inner_keys and layout.count_wanted(outline.inner_keys) > own:
        scanner.peek()
        yield from _rows_by_id(scanner)
    elif outline.inner_keys and all(map(str.isdecimal, outline.inner_keys)):
        raise BadRow(1, 'the file holds a table column by column; in pandas, save it with orient="records"')
    else:
        yield _next_row(scanner)


def _rows_under(scanner: JsonScanner, path: str) -> Rows:
    """Read the rows under a key. A path such as "data.test" names a key of an inner object."""
    seen: list[str] = []
    found = False
    for key in scanner.members() if scanner.peek() == "{" else ():
        if key == path and (start := scanner.peek()) in ("[", "{"):
            yield from _array_rows(scanner) if start == "[" else _rows_by_id(scanner)
            found = True
        elif path.startswith(f"{key}.") and scanner.peek() == "{":
            yield from _rows_under(scanner, path.removeprefix(f"{key}."))
            found = True
        else:
            _skip(scanner)
            seen += [key] if len(seen) < 100 else []
    if not found:
        keys = f"the object's keys are: {list_names(seen)}" if seen else "this is no object with keys, so remove it"
        raise BadRow(scanner.line, f"taskset.rows: there is no list of rows under {path!r}; {keys}")
