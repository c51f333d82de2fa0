"""Reads the right answers from a task, and numbers from text."""

import re
from decimal import Decimal
from typing import Any

from ...configs.errors import suggest
from ...configs.rewards import ScoringConfig
from ...schemas.encoding import encode
from ...schemas.task import WireTaskData

_NUMBER = re.compile(
    r"""
    (?P<sign> (?<![\w)]) [-\u2212\u2013] (?:\\?[$€£¥₹])? )?   # after a word or a digit, a dash is not a minus sign
    (?P<digits>
        (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?
        | (?<![\w.]) \.\d+
    )
    (?P<exponent> [eE][-+]?\d{1,3} (?!\w) )?
    """,
    re.VERBOSE,
)
# The thousands separators of LaTeX and of typeset text.
_OTHER_SEPARATORS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})")
_SEARCHED_CHARACTERS = 2**20


def numbers_in(text: str) -> list[Decimal]:
    found = _NUMBER.findall(_OTHER_SEPARATORS.sub(",", text[-_SEARCHED_CHARACTERS:]))
    return [Decimal(("-" if sign else "") + digits.replace(",", "") + exponent) for sign, digits, exponent in found]


def last_number(text: str) -> Decimal | None:
    """Return the last number in the text, or None.

    A number contains no space or newline, so only the word with the last digit has to be parsed.
    """
    if not (digit := re.search(r"\d", text[-_SEARCHED_CHARACTERS:][::-1])):
        return None
    end = len(text) - digit.start()
    start = max(0, text.rfind(" ", 0, end), text.rfind("\n", 0, end))
    return next(reversed(numbers_in(text[start : end + 1])), None)


def expected_number(text: str) -> Decimal:
    """Return the last number in a task's answer. Raises ValueError if it has none, or is ambiguous, as "3/4" is."""
    found = numbers_in(text)
    if not found:
        raise ValueError(f"{text[:60]!r} has no number in it")
    if len(found) > 1 and not re.search(r"[^\W\d]{4}|[#=\n]", text):
        raise ValueError(f"{text[:60]!r} is not one number; write it like -1,234.5")
    return found[-1]


def check_columns(data: WireTaskData, scoring: ScoringConfig) -> None:
    """Raise ValueError if a built-in reward could not be computed for this task."""
    row = data.row()
    for key, function in scoring.functions().items():
        if not (column := function.column):
            continue
        if column not in row:
            raise ValueError(f"{key} needs the column {column!r} (its args.field); {suggest(column, row)}")
        answers = accepted_answers(row[column])
        if not answers or not all(answer.strip() for answer in answers):
            raise ValueError(f"{key} needs an answer in the column {column!r}, which is empty here")
        if function.fn == "numeric":
            try:
                for answer in answers:
                    expected_number(answer)
            except ValueError as error:
                raise ValueError(f"{key}, column {column!r}: {error}") from None


def accepted_answers(value: Any) -> list[str]:
    """Return the right answers in a column's value, as text. A list holds several right answers."""
    values = value if isinstance(value, list) else [value]
    return [item if isinstance(item, str) else encode(item).decode() for item in values if item is not None]
