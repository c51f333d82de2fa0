"""Gets the columns that a built-in reward reads from a task."""

from typing import Any

from ....configs.rewards import MetricConfig
from ....schemas.task import WireTaskData
from .options import DEFAULT_COLUMN


def accepted_values(value: Any) -> list[Any]:
    """Return the right answers in a column's value. A list holds several right answers."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def table_remedy(column: str, table: dict[str, Any], is_text: bool = False) -> str:
    """Return how to take the answer out of a table, such as SQuAD's, that the column holds or spells as text."""
    key = "text" if "text" in table else str(next(iter(table), "text"))
    source = f"({in_template(column)} | parse)" if is_text else in_template(column)
    return answer_remedy(column, f"{source}.{key}" if key.isidentifier() else f"{source}[{key!r}]")


def answer_remedy(column: str, expression: str) -> str:
    """Return the settings that make a reward read this expression in place of the column."""
    return f'taskset.answer = "{{{{ {expression} }}}}"' + ("" if column == "answer" else ' with args.field = "answer"')


def in_template(column: str) -> str:
    return column if column.isidentifier() else f"row[{column!r}]"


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
