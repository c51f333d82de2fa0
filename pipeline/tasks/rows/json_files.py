"""Reads rows from JSON: one object a line, an array, or an object that holds the rows under a key or by their ids."""

import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....configs.errors import list_names
from .base import MAX_COLUMNS, TOO_DEEP, TOO_WIDE, BadRow, Layout, Row, is_too_deep
from .json_scanner import JsonScanner, decode_value
from .text import open_text, read_lines

Rows = Iterator[tuple[int, Row]]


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
        shape = _skip(scanner) if scanner.peek() == "{" else None
        is_one_object = not scanner.peek()
    with open_text(path) as file:
        if shape is not None and is_one_object:
            yield from _object_rows(JsonScanner(file), shape, layout, is_lines=".json" not in path.suffixes)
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


def _skip(scanner: JsonScanner, depth: int = 0) -> Any:
    """Pass over a value, which may be too large to hold. Return its shape: a list keeps only its first item."""
    if scanner.peek() == "{" and depth < 2:
        members = ((key, _skip(scanner, depth + 1)) for key in scanner.members())
        return dict(_first(members, MAX_COLUMNS))
    if scanner.peek() == "[":
        return [
            dict.fromkeys(it) for it in _first((scanner.value() for _ in scanner.items()), 1) if isinstance(it, dict)
        ]
    scanner.value()
    return None


def _first(items: Iterator[Any], count: int) -> list[Any]:
    """Return the first items, after reading past all the others."""
    first = list(itertools.islice(items, count))
    deque(items, maxlen=0)
    return first


def _lists_in(shape: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield the path of each list of objects, with the keys of its first object."""
    for key, value in shape.items():
        if isinstance(value, dict):
            yield from _lists_in(value, f"{prefix}{key}.")
        elif value:
            yield prefix + key, list(value[0])


def _object_rows(scanner: JsonScanner, shape: dict[str, Any], layout: Layout, is_lines: bool) -> Rows:
    """Read a file that is one object. The rows are wherever most of the columns that the config uses are."""
    has_ids = shape and all(isinstance(value, dict) for value in shape.values())
    inner = list(next(iter(shape.values()))) if has_ids else []
    counts = {path: layout.count_wanted(columns) for path, columns in _lists_in(shape)}
    own, by_id, best = layout.count_wanted(shape), layout.count_wanted(inner), max(counts.values(), default=-1)
    if by_id > own and by_id >= best:
        scanner.peek()
        yield from _rows_by_id(scanner)
    # A tie goes to the list, unless the file's extension says that each line is a row.
    elif best > own or (best == own and layout.wanted and not is_lines):
        first, *others = (path for path, count in counts.items() if count == best)
        if others:
            keys = list_names([first, *others])
            raise BadRow(1, f"there are rows under several keys ({keys}); name one in taskset.rows")
        yield from _rows_under(scanner, first)
    elif inner and all(map(str.isdecimal, inner)):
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
