"""Compares a reply with a task's answer as text."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from ....schemas.encoding import encode
from .lazy_pattern import lazy_pattern
from .marks import LONGEST_LINE, UNSPACED
from .numbers import PLAIN_NUMBER

_WORD = lazy_pattern(rf"[^\W_{UNSPACED}]+")
_UNSPACED = lazy_pattern(f"[{UNSPACED}]")
_STARTS_IN_NUMBER = lazy_pattern(
    rf"""(?<=\d[./])\d | (?<=\d,)\d{{3}}(?!\d) | (?<=\d)[-\u2212.]\d
    | (?<=[-\u2212.]) (?<![^\W{UNSPACED}].) (?<![-.)].) \d   # after a minus sign or a leading decimal point""",
    re.VERBOSE,
)
_CONTINUES_NUMBER = lazy_pattern(r"\.(?!0{1,9}(?!\d))\d|,\d{3}(?!\d)|/\d")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def equals_answer(text: str, answer: Any, ignore_case: bool = False) -> bool:
    """Return whether the text is the answer. A JSON number or boolean is compared by value, however it is spelt."""
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return len(text) < LONGEST_LINE and bool(PLAIN_NUMBER.fullmatch(text)) and Decimal(text) == Decimal(str(answer))
    fold = str.casefold if ignore_case or isinstance(answer, bool) else str
    return fold(text) == fold(as_text(answer).strip())


def contains_answer(text: str, answer: Any, ignore_case: bool = False) -> bool:
    """Return whether the answer occurs in the text, other than as a piece of a longer word or number."""
    fold = str.casefold if ignore_case or isinstance(answer, bool) else str
    wanted = as_text(answer).removesuffix(".0") if isinstance(answer, float) else as_text(answer).strip()
    text, wanted, position = fold(text), fold(wanted), 0
    while (start := text.find(wanted, position)) >= 0:
        if not _is_piece(text, start, start + len(wanted)):
            return True
        position = word.end() if (word := _WORD.match(text, start)) else start + 1
    return False


def _is_piece(text: str, start: int, end: int) -> bool:
    before, first, last, after = text[max(0, start - 2) : start], text[start], text[end - 1], text[end : end + 2]
    # An underscore joins the parts of a name, but around a word it is Markdown's emphasis.
    if _is_in_word(first) and _is_in_word(before.removesuffix("_")[-1:]):
        return True
    if _is_in_word(last) and _is_in_word(after.removeprefix("_")[:1]):
        return True
    if _STARTS_IN_NUMBER.match(text, start):
        return True
    return last.isdecimal() and bool(_CONTINUES_NUMBER.match(text, end))


def _is_in_word(character: str) -> bool:
    """Return whether the character is a letter, a digit or an accent, of a script that puts spaces between words."""
    return bool(character) and unicodedata.category(character)[0] in "LNM" and not _UNSPACED.match(character)
