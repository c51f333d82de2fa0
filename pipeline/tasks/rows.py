"""Reads the rows of a task file: JSON Lines, a JSON array or CSV."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ...configs.errors import UsageError

MAX_ROW_CHARACTERS = 8 * 2**20
MAX_ARRAY_BYTES = 256 * 2**20
TOO_LONG = "the row is over the limit of 8 MiB; keep large data outside the task file"

Row = dict[str, Any]
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_JSON = json.JSONDecoder(parse_constant=lambda _: None)
_SPACE = re.compile(r"\s*")


class BadRow(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield each row with its line number. Raises BadRow."""
    readers = {".jsonl": _json_rows, ".ndjson": _json_rows, ".json": _json_rows, ".csv": _csv_rows, ".tsv": _csv_rows}
    if not path.is_file():
        raise UsageError(f"taskset.path: {path} is not a file; a relative path starts at the config's folder")
    if path.suffix.lower() not in readers:
        raise UsageError(f"taskset.path: cannot read {path}; save the tasks as one of {', '.join(readers)}")
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from readers[path.suffix.lower()](file)
    except OSError as error:
        raise UsageError(f"taskset.path: cannot read {path}: {error.strerror}") from None


def _check_text(text: str, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        raise BadRow(
            first_line + text.count("\n", 0, bad.start()),
            "this is not UTF-8 text, or has a NUL; save the file as UTF-8",
        )


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        _check_text(line, number)
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(number, TOO_LONG)
        yield line


def _json_row(text: str, start: int, line: int) -> tuple[Row, int]:
    try:
        row, end = _JSON.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise BadRow(
            line + text.count("\n", start, error.pos),
            f"not valid JSON ({error.msg} at column {error.colno}); write one object a line, or one array of objects",
        ) from None
    except (RecursionError, ValueError) as error:
        raise BadRow(line, f"the row cannot be read: {error}") from None
    if not isinstance(row, dict):
        raise BadRow(line, 'a row must be a JSON object, such as {"prompt": "..."}')
    if end - start > MAX_ROW_CHARACTERS:
        raise BadRow(line, TOO_LONG)
    return row, end


def _json_rows(file: TextIO) -> Iterator[tuple[int, Row]]:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        yield from _array_rows(file)
        return
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip():
            row, end = _json_row(text, 0, number)
            if end < len(text):
                raise BadRow(number, f"{text[end:][:20]!r} follows the object; write one object a line, and no more")
            yield number, row


def _array_rows(file: TextIO) -> Iterator[tuple[int, Row]]:
    if Path(file.name).stat().st_size > MAX_ARRAY_BYTES:
        raise BadRow(1, "a JSON array is limited to 256 MiB; save the tasks as JSON Lines")
    text = file.read()
    _check_text(text, 1)
    line, position = 1, 0

    def advance(to: int) -> str:
        """Move to the first non-space character at or after `to`, and return it."""
        nonlocal line, position
        space = _SPACE.match(text, to)
        end = space.end() if space else to
        line, position = line + text.count("\n", position, end), end
        return text[end : end + 1]

    advance(0)
    while advance(position + 1) != "]":
        row, end = _json_row(text, position, line)
        yield line, row
        if advance(end) == "]":
            break
        if text[position : position + 1] != ",":
            raise BadRow(line, "expected ',' or ']' after a row; is the file cut short?")
    if advance(position + 1):
        raise BadRow(line, "text follows the array; write one array of objects, or one object a line")


def _csv_rows(file: TextIO) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(file)
    skipped, first = next(((n, line) for n, line in enumerate(lines) if line.strip(",;\t \n")), (0, ""))
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):
        delimiter, skipped = declared[1], skipped + 1
    else:
        delimiter = max(",;\t", key=lambda candidate: len(next(csv.reader([first], delimiter=candidate), [])))
        lines = itertools.chain([first], lines)
    # If the header has a space after a separator, such spaces are padding in every row. Otherwise they are data.
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in first)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            if header and any(map(str.strip, cells)):
                yield line, _csv_row(header, cells, line)
            elif any(map(str.strip, cells)):
                header = _csv_header(cells, line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        problem = TOO_LONG if "field limit" in str(error) else f'not valid CSV ({error}); write a quote in a cell as ""'
        raise BadRow(line, problem) from None


def _csv_header(cells: list[str], line: int) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name in header:
        if name and header.count(name) > 1:
            raise BadRow(line, f"the column {name!r} appears twice; rename one")
    return header


def _csv_row(header: list[str], cells: list[str], line: int) -> Row:
    named = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < named or any(map(str.strip, cells[len(header) :])):
        raise BadRow(
            line,
            f"the row has {len(cells)} cells, but the header ({', '.join(header)[:200]}) has {len(header)}; "
            "the first line must name the columns, and a cell that contains the separator needs quotes",
        )
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        raise BadRow(line, TOO_LONG)
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
    if list(row) == [cell.strip() for cell in row.values()]:
        raise BadRow(line, "the header is repeated here; remove this line")
    return row
