"""Gets the columns that a built-in reward reads from a task."""

from typing import Any

from ....configs.rewards import MetricConfig
from ....schemas.task import WireTaskData
from .options import DEFAULT_COLUMN


def accepted_values(value: Any) -> list[Any]:
    """Return the right answers in a column's value. A list holds several right answers."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def row_for(data: WireTaskData, function: MetricConfig) -> dict[str, Any]:
    """Return the task's row, with the answer and any options under the names that the reward has for them."""
    choices = function.args.get("choices", DEFAULT_COLUMN) if function.fn == "choice" else None
    return row_with(data, function.column, choices)


def row_with(data: WireTaskData, *columns: str | list[str] | None) -> dict[str, Any]:
    """Return the task's row, with these columns under these names even if the task spells them in another way."""
    row = data.row()
    for name in (name for it in columns for name in (it if isinstance(it, list) else [it])):
        if name and name not in row and name in data:
            row[name] = data[name]
    return row
