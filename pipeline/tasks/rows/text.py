"""Reads a text file, which may be compressed, in pieces of bounded size."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from ....configs.extras import require_extra
from .base import MAX_ROW_CHARACTERS, TOO_LONG, BadRow

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _open_zstd(path: Path) -> Any:
    require_extra("pyarrow", "parquet", "a .zst file")
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def open_text(path: Path) -> TextIO:
    decompress = DECOMPRESSORS.get(path.suffix.lower())
    binary = decompress(path) if decompress else path.open("rb")
    return io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")


def check_text(text: str, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        raise BadRow(
            first_line + text.count("\n", 0, bad.start()),
            "this is not UTF-8 text, or has a NUL; save the file as UTF-8",
        )


def read_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        check_text(line, number)
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRow(number, TOO_LONG)
        yield line
