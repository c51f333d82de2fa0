"""Notices, from a sample of tasks, that a built-in reward would score right replies wrongly, and names a better one."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ....configs.rewards import MetricConfig, ScoringConfig
from ....schemas.task import WireTaskData
from ..cells import parse_cell
from .columns import accepted_values, answer_remedy, in_template, row_for, table_remedy
from .marks import marks_in
from .options import options_of, read_options, readings_of
from .texts import as_text

Answers = list[tuple[Any, dict[str, Any]]]
"""Each answer of the sample, with its task's row."""

LONG_ANSWER = 200
# With four options, the chance that none of this many answers is the first is about 1 in 300.
ENOUGH_TO_MISS_AN_INDEX = 20
ENOUGH_TO_SEE_CLASSES = 20

_LETTER = re.compile(r"\(?[A-Za-z][.)]?")
_SHORT_NUMBER = re.compile(r"-?\d{1,2}(?:\.\d)?")
_INDEX = re.compile(r"\d{1,2}")
_CLASS_NUMBER = re.compile(r"-1|\d{1,2}")  # Published sets give -1 to a row that has no class.
_OPTIONS_COLUMN = re.compile(r"choice|option|ending|candidate|alternative|answers", re.IGNORECASE)
_LATEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi|text|left|begin|infty|circ|cdot|times|boxed)(?![a-z])|\^\{")


def unsuitable_rewards(sample: Sequence[WireTaskData], scoring: ScoringConfig) -> list[str]:
    """Return a warning for each built-in reward that does not suit the answers of these tasks."""
    warnings = []
    for key, function in scoring.functions().items():
        if column := function.column:
            rows = [row_for(data, function) for data in sample]
            answers = [(value, row) for row in rows for value in accepted_values(row.get(column))]
            if answers and (advice := _advice_for_shape(function, column, answers) or _advice_for(function, answers)):
                warnings.append(f"{key} ({function.fn}) may not suit the column {column!r}: {advice}")
    return warnings


def _advice_for_shape(function: MetricConfig, column: str, answers: Answers) -> str | None:
    """Notice a table, or a list that is stored as text, which a reply would have to repeat with all its brackets."""
    if function.fn not in ("exact", "contains", "regex"):
        return None
    for value, _ in answers:
        parsed, shown = parse_cell(value), as_text(value)[:40]
        if isinstance(parsed, dict) and parsed:
            return (
                f"it has answers that are tables, such as {shown!r}, which a reply must repeat whole; "
                f"to take one part, set {table_remedy(column, parsed, is_text=isinstance(value, str))}"
            )
        if isinstance(value, str) and isinstance(parsed, list) and {type(it) for it in parsed} == {str}:
            return (
                f"it has answers that spell a list, such as {shown!r}, which a reply must repeat whole; "
                f"if each item is a right answer, set {answer_remedy(column, f'{in_template(column)} | parse')}"
            )
    return None


def _advice_for(function: MetricConfig, answers: Answers) -> str | None:
    if function.fn == "choice":
        return _advice_for_choice(function, answers)
    if function.fn in ("exact", "contains", "numeric", "math") and (column := _indexed_column(answers)):
        return (
            f"its answers look like indexes into the options in {column!r}, and a reply names an option by its letter; "
            f'use fn = "choice" with args.choices = "{column}"'
        )
    texts = [as_text(value).strip() for value, _ in answers]

    def example(test: Callable[[str], object], share: float) -> str | None:
        found = [text for text in texts if test(text)]
        return repr(found[0][:40]) if len(found) >= share * len(texts) else None

    is_label = function.fn == "exact" and (function.column or "").lower() == "label"
    if is_label and len(texts) >= ENOUGH_TO_SEE_CLASSES and example(_CLASS_NUMBER.fullmatch, 1):
        remedy = answer_remedy("label", "['no', 'yes'][label]")
        return f"its answers look like class numbers; if a reply names the class, give their names, as in {remedy}"
    if function.fn in ("contains", "math") and (found := example(_LETTER.fullmatch, 0.8)):
        return f'its answers are single letters, such as {found}, and a reply may mention several; use fn = "choice"'
    if function.fn not in ("exact", "contains"):
        return None
    if found := example(_is_worked_solution, 0.5):
        return (
            f"its answers are worked solutions, such as {found}, which no reply will repeat; "
            'use fn = "numeric" or "math", which find the marked answer in them'
        )
    if found := example(_LATEX.search, 0.1):
        return f'it has answers in LaTeX, such as {found}, which can be written in many ways; use fn = "math"'
    if found := example(lambda text: len(text) > LONG_ANSWER, 0.5):
        return f'its answers are long, such as {found}, and a reply must repeat one word for word; use fn = "judge"'
    if function.fn == "contains" and (found := example(_SHORT_NUMBER.fullmatch, 0.5)):
        return (
            f"its answers are short numbers, such as {found}, which the working of a wrong reply may hold too; "
            'use fn = "numeric"'
        )
    return None


def _is_worked_solution(text: str) -> bool:
    return len(text.split()) > 5 and bool(marks_in(text))


def _option_columns(answers: Answers) -> list[str]:
    """Return the columns that look like lists of options, if every answer is a small number."""
    if not all(_INDEX.fullmatch(as_text(value)) for value, _ in answers):
        return []
    return [name for name, value in answers[0][1].items() if _OPTIONS_COLUMN.search(name) and read_options(value)]


def _indexed_column(answers: Answers) -> str | None:
    """Return the column of options that every answer is an index into, if there is one."""
    for column in _option_columns(answers):
        pairs = [(as_text(value), read_options(row.get(column))) for value, row in answers]
        is_index = all(options and int(text) <= len(options.labels) for text, options in pairs)
        if is_index and not all(options and options.find_text(text) for text, options in pairs):
            return column
    return None


def _advice_for_choice(function: MetricConfig, answers: Answers) -> str | None:
    try:
        pairs = [(value, options_of(row, function.args.get("choices"))) for value, row in answers]
    except ValueError:
        return None  # The task is refused for this, with its own message.
    if not any(options.values for _, options in pairs) and (columns := _option_columns(answers)):
        return (
            "its answers are numbers, and no options were found, so a reply that gives an option's text scores 0; "
            f'set args.choices = "{columns[0]}"'
        )
    if function.args.get("answer_is"):
        return None
    ways = [readings_of(value, options) for value, options in pairs]
    indexes = [way["index"] for way in ways if "index" in way]
    is_always_text = all(options.find_text(as_text(value)) for value, options in pairs)
    is_letter_elsewhere = any(
        way.keys() == {"label"} and way["label"] not in options.find_text(as_text(value))
        for way, (value, options) in zip(ways, pairs, strict=True)
    )
    if is_always_text and is_letter_elsewhere:
        return (
            "each answer is the text of an option, but a capital letter is read as a label; "
            'set args.answer_is = "text", or else "label"'
        )
    if indexes and len(answers) >= 5 and is_always_text and any(not way.keys() & {"text", "label"} for way in ways):
        return 'each answer is the text of an option, but numbers are read as indexes; set args.answer_is = "text"'
    if len(indexes) >= ENOUGH_TO_MISS_AN_INDEX and 0 not in indexes and len(set(indexes)) > 1:
        return (
            'its answers are read as indexes from 0, but none is 0; if 1 means A, set args.answer_is = "index_from_1", '
            'and otherwise "index"'
        )
    return None
