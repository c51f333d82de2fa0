"""Reads rows from Parquet and Arrow files, a small batch at a time."""

import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from ....configs.extras import require_extra
from .base import MAX_COLUMNS, MAX_ROW_CHARACTERS, TOO_LONG, TOO_WIDE, BadRow, Layout, Row

BATCH_BYTES = 2**20
BATCH_ROWS = 256


def read_parquet(path: Path, layout: Layout) -> Iterator[tuple[int, Row]]:
    require_extra("pyarrow", "parquet", "a Parquet file")
    return _rows(_parquet_batches(path))


def read_arrow(path: Path, layout: Layout) -> Iterator[tuple[int, Row]]:
    require_extra("pyarrow", "parquet", "an Arrow file")
    return _rows(_arrow_batches(path))


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    # Without these two settings pyarrow loads a whole row group, which may be the whole file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = max(1, min(BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            yield from file.iter_batches(size, [index], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc

    with path.open("rb") as file:
        # Arrow has two formats under one extension. Feather files are of the first, and `datasets` writes the second.
        has_index = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_index:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, batch.num_rows, BATCH_ROWS))


def _rows(batches: Iterator[Any]) -> Iterator[tuple[int, Row]]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            names = batch.schema.names
            if len(names) > MAX_COLUMNS:
                raise BadRow(1, TOO_WIDE)
            if len(set(names)) < len(names):
                raise BadRow(1, "two columns have the same name; rename one")
            for row in _with_short_floats(batch).to_pylist():
                number += 1
                if _characters(row := _plain(row)) > MAX_ROW_CHARACTERS:
                    raise BadRow(number, TOO_LONG)
                yield number, row
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise OSError(str(error)) from None


def _with_short_floats(batch: Any) -> Any:
    """Widen 32-bit floats by way of their text, so that 0.1 stays 0.1 and does not become 0.10000000149."""
    import pyarrow

    columns = [it.cast("string").cast("float64") if it.type == "float32" else it for it in batch.columns]
    return pyarrow.RecordBatch.from_arrays(columns, batch.schema.names)


def _plain(value: Any) -> Any:
    """Return the value that a JSON file of the same rows would give. Bytes stay, since they may be a picture."""
    if value is None or isinstance(value, str | int | bytes):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        # pyarrow gives a map as a list of pairs.
        is_map = value and isinstance(value[0], tuple)
        return {str(key): _plain(item) for key, item in value} if is_map else list(map(_plain, value))
    if isinstance(value, Decimal):
        return format(value, "f")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
