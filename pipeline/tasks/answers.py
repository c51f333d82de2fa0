"""Reads the right answers from a task, and checks before a run that its rewards can use them."""

from collections.abc import Sequence
from typing import Any

from ...configs.errors import suggest
from ...configs.rewards import MetricConfig, ScoringConfig
from ...schemas.task import WireTaskData
from .answer_expressions import expected_expression
from .answer_numbers import expected_number
from .answer_options import DEFAULT_COLUMN, expected_options, options_of
from .answer_texts import as_text
from .reward_advice import advice_for


def accepted_values(value: Any) -> list[Any]:
    """Return the right answers in a column's value. A list holds several right answers."""
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def accepted_answers(value: Any) -> list[str]:
    """Return the right answers in a column's value, as text."""
    return [as_text(item) for item in accepted_values(value)]


def row_for(data: WireTaskData, *columns: str | list[str] | None) -> dict[str, Any]:
    """Return the task's row, with these columns under these names even if the task spells them in another way."""
    row = data.row()
    for name in (name for it in columns for name in (it if isinstance(it, list) else [it])):
        if name and name not in row and name in data:
            row[name] = data[name]
    return row


def _row_of(data: WireTaskData, function: MetricConfig) -> dict[str, Any]:
    choices = function.args.get("choices", DEFAULT_COLUMN) if function.fn == "choice" else None
    return row_for(data, function.column, choices)


def check_columns(data: WireTaskData, scoring: ScoringConfig) -> None:
    """Raise ValueError if a built-in reward could not be computed for this task."""
    expected_answers(data, scoring)


def expected_answers(data: WireTaskData, scoring: ScoringConfig) -> dict[str, str]:
    """Return the answer that each built-in reward expects, as it understands it, by the reward's dotted key.

    Raises ValueError if one cannot use the task's answer.
    """
    expected = {}
    for key, function in scoring.functions().items():
        if not (column := function.column):
            continue
        if column not in (row := _row_of(data, function)):
            raise ValueError(f"{key} needs the column {column!r} (its args.field); {suggest(column, row)}")
        answers = [answer.strip() for answer in accepted_answers(row[column])]
        if not answers or not all(answers):
            raise ValueError(f"{key} needs an answer in the column {column!r}, which is empty here")
        try:
            expected[key] = " or ".join(_understood(function, answers, row))
        except ValueError as error:
            raise ValueError(f"{key}, column {column!r}: {error}") from None
    return expected


def _understood(function: MetricConfig, answers: list[str], row: dict[str, Any]) -> list[str]:
    if function.fn == "numeric":
        return [str(expected_number(answer)) for answer in answers]
    if function.fn == "math":
        return [expected_expression(answer) for answer in answers]
    if function.fn == "choice":
        options, values = options_of(row, function.args.get("choices")), accepted_values(row[function.args["field"]])
        return [options.describe(it) for it in expected_options(values, options, function.args.get("answer_is"))]
    return answers


def unsuitable_rewards(sample: Sequence[WireTaskData], scoring: ScoringConfig) -> list[str]:
    """Return a warning for each built-in reward that does not suit the answers of these tasks."""
    warnings = []
    for key, function in scoring.functions().items():
        if column := function.column:
            rows = [_row_of(data, function) for data in sample]
            answers = [(value, row) for row in rows for value in accepted_values(row.get(column))]
            if answers and (advice := advice_for(function, answers)):
                warnings.append(f"{key} ({function.fn}) may not suit the column {column!r}: {advice}")
    return warnings
