"""Compares two expressions with math-verify. Only a child process imports this, since a comparison may never end."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from ...pipeline.tasks.answers.expressions import without_letter_unit
from ..failures import RewardError

DECIMAL_PLACES = 6
# math-verify's own time limit is an alarm signal, which cannot interrupt arithmetic on huge numbers, and it reports a
# timeout as "not equal". So it is turned off here, and the scorer ends this process instead.
NO_LIMIT = 0
_BASE = re.compile(r"\d_\{?(\d+)\}?\Z")
_LETTERS = re.compile(r"\\(?:text[a-z]*|mbox|begin|end) ?\{[^{}]*\}|\\?[a-zA-Z]+")
# math-verify takes a last letter such as m or d for a unit, so that 2m would equal 2d. Units are gone by now.
_CONFIG = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

logging.getLogger("math_verify").setLevel(logging.ERROR)


def _with_i_apart(latex: str) -> str:
    """math-verify's symbols are complex only if an i stands apart, and a complex symbol never equals a real one."""
    return _LETTERS.sub(lambda it: it[0].replace("i", " i ") if len(it[0]) <= 2 and it[0] != "in" else it[0], latex)


@lru_cache(maxsize=16)
def _parsed(latex: str) -> Any:
    """Return the expression, or None if the text is not one. Other modes would settle for a part of the text."""
    found = parse(
        f"$${_with_i_apart(latex).strip()}$$",
        [_CONFIG],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=NO_LIMIT,
        raise_on_error=True,
    )
    return found[0] if found else None


def _decimal_places(expected: Any) -> int:
    """Return where decimals are rounded. It is further right for a small answer, which would otherwise equal 0."""
    try:
        size = abs(float(expected))
    except (TypeError, ValueError, OverflowError):
        return DECIMAL_PLACES
    return DECIMAL_PLACES + (max(0, -int(f"{size:e}".partition("e")[2]) - 1) if 0 < size < 1 else 0)


def _in_other_bases(first: str, second: str) -> bool:
    """Return whether both are numerals with a base, as 52_8 is, and the bases differ. math-verify ignores them."""
    bases = [found[1] for text in (first, second) if (found := _BASE.search(text))]
    return len(set(bases)) == 2


def equals_any(given: str | None, answers: list[str]) -> bool | None:
    """Return whether the expression equals one of the answers, or None if there is none that can be read.

    Raises RewardError if an answer cannot be read, whatever the reply was.
    """
    for answer in (answer for answer in answers if _parsed(answer) is None):
        raise RewardError(f"math-verify cannot read the task's answer {answer[:200]!r}; mend its LaTeX, or use a judge")
    if given is None or _parsed(given) is None:
        return None
    # A letter is dropped as a unit on one side at a time, so "2 m" equals both "2m" and "2", but not "2 s".
    pairs = dict.fromkeys(
        pair
        for answer in answers
        for pair in ((answer, given), (without_letter_unit(answer), given), (answer, without_letter_unit(given)))
    )
    return any(_equals(*pair) for pair in pairs)


def _equals(answer: str, given: str) -> bool:
    expected = _parsed(answer)
    return not _in_other_bases(answer, given) and verify(
        expected, _parsed(given), _decimal_places(expected), timeout_seconds=NO_LIMIT, raise_on_error=True
    )


# The first comparison builds the parser's tables, which should not count against a reward's time.
equals_any(r"\frac{\sqrt{4}}{2}", ["x + 1"])
