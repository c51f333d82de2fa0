"""A flat table, with a row for each seat of each rollout."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ....configs.extras import require_extra
from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode
from ....schemas.trace import WireTrace

BATCH_ROWS = 2000
_TYPES = {
    "string": "run rollout group task seat model harness status stop_condition error_type error prompt reply data",
    "int64": "index attempt policy_version turns calls input_tokens cached_tokens output_tokens",
    "float64": "reward agent_seconds",
    "bool": "trainable",
}


def _row(trace: WireTrace) -> dict[str, Any]:
    rollout, seat, usage = trace.rollout, trace.agent, trace.usage
    error = trace.errors[-1] if trace.errors and not trace.ok else None
    return {
        **rollout.model_dump(include={"run", "group", "index", "attempt", "policy_version"}),
        "rollout": rollout.id,
        "task": trace.task.key,
        "seat": seat.name,
        "trainable": seat.trainable,
        "model": seat.config.model,
        "harness": seat.config.harness.id,
        "status": trace.status,
        "stop_condition": trace.stop_condition,
        "error_type": error and error.type,
        "error": error and error.message,
        "prompt": trace.task.data.prompt,
        "reply": trace.last_reply,
        "data": encode(trace.task.data.row()).decode(),
        "turns": len(trace.turns),
        "calls": len(trace.calls),
        "input_tokens": usage.input_tokens,
        "cached_tokens": usage.cached_input_tokens or 0,
        "output_tokens": usage.completion_tokens,
        "reward": trace.reward,
        "agent_seconds": trace.timing.agent.seconds,
        **{f"rewards.{name}": reward.score for name, reward in trace.rewards.items()},
        **{f"metrics.{name}": value for name, value in trace.metrics.items()},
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
    rows, count = (_row(trace) for episode in episodes for trace in episode.traces), 0
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))
            count += len(batch)
    return count
