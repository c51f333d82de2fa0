"""Reads the right answers from a task, and checks before a run that its rewards can use them."""

from typing import Any

from ....configs.errors import suggest
from ....configs.rewards import MetricConfig, ScoringConfig
from ....schemas.task import WireTaskData
from .columns import accepted_values, row_for, table_remedy
from .expressions import expected_expression
from .numbers import expected_number
from .options import expected_options, options_of
from .texts import as_text


def accepted_answers(value: Any) -> list[str]:
    """Return the right answers in a column's value, as text."""
    return [as_text(item) for item in accepted_values(value)]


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
        if column not in (row := row_for(data, function)):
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
    column = function.args["field"]
    tables = [value for value in accepted_values(row[column]) if isinstance(value, dict)]
    if tables and function.fn in ("numeric", "math", "choice"):
        raise ValueError(f"the answer is a table; take one part of it, as in {table_remedy(column, tables[0])}")
    if function.fn == "numeric":
        return [str(expected_number(answer)) for answer in answers]
    if function.fn == "math":
        return [expected_expression(answer) for answer in answers]
    if function.fn == "choice":
        options, values = options_of(row, function.args.get("choices")), accepted_values(row[column])
        return [options.describe(it) for it in expected_options(values, options, function.args.get("answer_is"))]
    return answers
