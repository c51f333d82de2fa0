"""Chooses a task file's reader by its extension."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from ....configs.errors import UsageError
from .arrow_files import read_arrow, read_parquet
from .base import BadRow, Layout, Row, respell
from .json_files import read_json
from .tables import read_table
from .text import DECOMPRESSORS

# These are found under another spelling only in tables, whose headers people type. In a published JSON or Parquet
# file, a column such as "Image" or "Files" has a meaning of its own.
_FIELDS_OF_TABLES = frozenset({"id", "files", "image"})


class Format(NamedTuple):
    read: Callable[[Path, Layout], Iterator[tuple[int, Row]]]
    unit: str
    """What the numbers that `read` yields count."""


_JSON, _TABLE = Format(read_json, "line"), Format(read_table, "line")
_TEXT_FORMATS = {".jsonl": _JSON, ".ndjson": _JSON, ".json": _JSON, ".csv": _TABLE, ".tsv": _TABLE}
_FORMATS = _TEXT_FORMATS | {
    ".parquet": Format(read_parquet, "row"),
    **dict.fromkeys((".arrow", ".feather"), Format(read_arrow, "row")),
}


class Place(NamedTuple):
    """Where a row is."""

    file: Path
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


def find_format(path: PurePath) -> Format | None:
    if path.suffix.lower() in DECOMPRESSORS:
        return _TEXT_FORMATS.get(path.with_suffix("").suffix.lower())
    return _FORMATS.get(path.suffix.lower())


def is_table(path: PurePath) -> bool:
    return find_format(path) is _TABLE


def read_rows(path: Path, layout: Layout) -> Iterator[tuple[Place, Row]]:
    """Yield each row with its place. Raises UsageError."""
    kind = _format_for(path, layout)
    names = layout.wanted | (layout.optional if kind is _TABLE else layout.optional - _FIELDS_OF_TABLES)
    number = 1
    try:
        for number, row in kind.read(path, layout):
            yield Place(path, kind.unit, number), respell(row, names)
    except BadRow as error:
        _refuse_pointer(path)
        raise UsageError(f"{Place(path, kind.unit, error.number)}: {error.problem}") from None
    except ValueError as error:
        raise UsageError(f"{Place(path, kind.unit, number)}: {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"taskset.path: cannot read {path}: {error.strerror}") from None
        _refuse_pointer(path)
        raise UsageError(
            f"taskset.path: {path} is damaged, or is not what its extension says ({str(error).strip()[:200]}); "
            "download or save it again"
        ) from None


def _format_for(path: Path, layout: Layout) -> Format:
    if not (kind := find_format(path)):
        raise UsageError(
            f"taskset.path: cannot read {path}; save the tasks as one of {', '.join(_FORMATS)} "
            f"(a text file may be compressed: {', '.join(DECOMPRESSORS)})"
        )
    settings = {"rows": (_JSON, "JSON"), "columns": (_TABLE, "CSV or TSV"), "quotes": (_TABLE, "CSV or TSV")}
    for key, (suited, name) in settings.items():
        if getattr(layout, key) is not None and kind is not suited:
            raise UsageError(f"taskset.{key} is for a {name} file, which {path} is not; remove it")
    return kind


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            raise UsageError(f"taskset.path: {path} is only a Git LFS pointer to the data; run `git lfs pull` there")
