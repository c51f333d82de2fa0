"""Reads the options of a multiple-choice task, and which of them its answer names."""

import re
from string import ascii_uppercase
from typing import Any, NamedTuple

from ....configs.errors import suggest
from ..cells import parse_cell
from .texts import as_text

DEFAULT_COLUMN = "choices"
OTHER_OPTIONS = "for options that are nested or in another form, make the column `choices` with taskset.choices"

_LABEL = re.compile(r"\(?([A-Za-z]|\d{1,2})[.):]?")
_LABELLED = re.compile(r"\s*\(?([A-Z])[.):]\s*(.*)", re.DOTALL)
_INDEX = re.compile(r"(\d{1,9})(?:\.0)?")


class Options(NamedTuple):
    labels: list[str]
    values: list[Any]
    """What each option says. It is empty if the task has no column of options."""

    def text(self, index: int) -> str:
        return as_text(self.values[index]).strip() if self.values else ""

    def describe(self, index: int) -> str:
        return f"{self.labels[index]} ({self.text(index)})" if self.values else self.labels[index]

    def find_label(self, label: str) -> int | None:
        """Return the index of the option with that label. Options that are numbered also go by A, B, C and so on."""
        for labels in (self.labels, ascii_uppercase[: len(self.labels)] if self.labels[0].isdigit() else ""):
            if (label := label.upper()) in list(labels):
                return labels.index(label)
        return None

    def find_text(self, text: str) -> list[int]:
        """Return the indexes of the options with that text. Case counts only where it tells options apart."""
        wanted, texts = _tidy(text), [_tidy(as_text(value)) for value in self.values]
        if wanted in texts:
            return [index for index, it in enumerate(texts) if it == wanted and it]
        found = [index for index, it in enumerate(texts) if it.casefold() == wanted.casefold()]
        return found if len({texts[index] for index in found}) == 1 else []


UNKNOWN_OPTIONS = Options(list(ascii_uppercase), [])


def _tidy(text: str) -> str:
    return " ".join(text.split()).strip("*\"'`$ ").removesuffix(".").strip("*\"'`$ ") or text.strip()


def options_of(row: dict[str, Any], choices: str | list[str] | None) -> Options:
    """Return a task's options, from the column or the columns that `choices` names. Raises ValueError."""
    if choices is None:
        return read_options(row.get(DEFAULT_COLUMN)) or UNKNOWN_OPTIONS
    for column in [choices] if isinstance(choices, str) else choices:
        if column not in row:
            raise ValueError(
                f"there is no column {column!r} (its args.choices); {suggest(column, row)} ({OTHER_OPTIONS})"
            )
    value = row[choices] if isinstance(choices, str) else [row[column] for column in choices]
    while isinstance(value, list) and value and value[-1] in (None, "") and not isinstance(choices, str):
        value = value[:-1]
    if not (options := read_options(value)):
        raise ValueError(
            f"args.choices gives {value!r:.60}, which is not 2 to 26 options; "
            f'give a list such as ["Paris", "Lyon"], or a table from letters to texts; {OTHER_OPTIONS}'
        )
    return options


def read_options(value: Any) -> Options | None:
    """Return the options in a column's value, or None if it has no form that options come in."""
    value, labels = parse_cell(value), None
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        labels, value = value.get("label"), value["text"]
    elif isinstance(value, dict):
        # A Parquet table gives each row every key, with null where the row has fewer options.
        labels = [label for label, text in value.items() if text is not None]
        value = [value[label] for label in labels]
    elif isinstance(value, list) and all(isinstance(it, dict) and {"label", "text"} <= it.keys() for it in value):
        labels, value = [it["label"] for it in value], [it["text"] for it in value]
    if not isinstance(value, list) or not 2 <= len(value) <= 26:
        return None
    if not all(isinstance(it, str | int | float | None) for it in value):
        return None
    return _lettered(value) if labels is None else _labelled(labels, value)


def _lettered(values: list[Any]) -> Options:
    """Return options A, B and so on. If each text already opens with its letter, as in "A) 21", that is dropped."""
    letters, texts = list(ascii_uppercase[: len(values)]), []
    for letter, value in zip(letters, values, strict=True):
        if not isinstance(value, str) or not (found := _LABELLED.fullmatch(value)) or found[1] != letter:
            return Options(letters, values)
        texts.append(found[2])
    return Options(letters, texts)


def _labelled(labels: Any, values: list[Any]) -> Options | None:
    found = [_LABEL.fullmatch(str(label).strip()) for label in labels] if isinstance(labels, list) else []
    names = [label[1].upper() for label in found if label]
    return Options(names, values) if len(set(names)) == len(found) == len(values) else None


def expected_options(answers: list[Any], options: Options, answer_is: str | None = None) -> list[int]:
    """Return the indexes of the right options. Raises ValueError if an answer names none, or could name two."""
    return [_expected(item, options, answer_is) for item in answers]


def _expected(value: Any, options: Options, answer_is: str | None) -> int:
    readings = readings_of(value, options, answer_is)
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if readings:
        ways = " or ".join(f'{options.labels[index]} (as "{way}")' for way, index in readings.items())
        raise ValueError(f"{value!r:.60} could mean option {ways}; say which with args.answer_is")
    if not options.values:
        raise ValueError(
            f"{value!r:.60} is not a letter or an index from 0; if it is an option's text, "
            f"name the column of options in args.choices; {OTHER_OPTIONS}"
        )
    raise ValueError(
        f"{value!r:.60} names none of the {len(options.labels)} options; give a letter, an index from 0 or an option's "
        'text, or say what it is with args.answer_is, such as "index_from_1"'
    )


def readings_of(value: Any, options: Options, answer_is: str | None = None) -> dict[str, int]:
    """Return the option that the answer names in each way of reading it, by the values of `answer_is`."""
    text, found = as_text(value).strip(), {}
    # As in a reply, a capital letter is a label even if another option says "C" or "c".
    if not answer_is and text.isalpha() and text in options.labels:
        return {"label": options.labels.index(text)}
    if (label := _LABEL.fullmatch(text)) and (index := options.find_label(label[1])) is not None:
        found["label"] = index
    elif (both := _LABELLED.fullmatch(text)) and options.find_label(both[1]) in options.find_text(both[2]):
        found["label"] = options.find_label(both[1])
    # Text that is a label of the task's own, such as ARC's "1", is no index.
    if (number := _INDEX.fullmatch(text)) and (answer_is or not (found and isinstance(value, str))):
        way, first = ("index_from_1", 1) if answer_is == "index_from_1" else ("index", 0)
        if 0 <= int(number[1]) - first < len(options.labels):
            found[way] = int(number[1]) - first
    # A number is not the text of an option: in MMLU, 2 means C even where another option says "2".
    may_be_text = answer_is or isinstance(value, str) or value in options.values
    if may_be_text and (same := options.find_text(text)):
        found["text"] = next((index for index in found.values() if index in same), same[0])
    return {way: index for way, index in found.items() if answer_is in (None, way)}
