"""A flat table, with a row for each seat of each rollout."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from ....configs.extras import require_extra
from ....schemas.episode import WireEpisode
from .rows import row_of

BATCH_ROWS = 2000
_TYPES = {
    "string": "run rollout group task seat model harness status stop_condition error_type error prompt reply data",
    "int64": "index attempt policy_version turns calls input_tokens cached_tokens output_tokens",
    "float64": "reward agent_seconds",
    "bool": "trainable",
}


def write(episodes: Iterable[WireEpisode], path: Path) -> int:
    """Write the table and return its row count. `episodes` is iterated twice, first to find the columns."""
    require_extra("pyarrow", "parquet", "the parquet format")
    import pyarrow
    import pyarrow.parquet

    columns = {name: kind for kind, names in _TYPES.items() for name in names.split()}
    for trace in (trace for episode in episodes for trace in episode.traces):
        columns |= {f"{kind}.{name}": "float64" for kind in ("rewards", "metrics") for name in getattr(trace, kind)}
    schema = pyarrow.schema([(name, pyarrow.type_for_alias(kind)) for name, kind in columns.items()])
    rows, count = (row_of(trace) for episode in episodes for trace in episode.traces), 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))
            count += len(batch)
    return count
