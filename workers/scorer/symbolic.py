"""Compares two expressions with math-verify. Only a child process imports this, since a comparison may never end."""

import logging
import re
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from ..failures import RewardError

DECIMAL_PLACES = 6
# math-verify's own time limit is an alarm signal, which cannot interrupt arithmetic on huge numbers, and it reports a
# timeout as "not equal". So it is turned off here, and the scorer ends this process instead.
NO_LIMIT = 0
_BASE = re.compile(r"\d_\{?(\d+)\}?\Z")
# math-verify takes a last letter such as m or d for a unit, so that 2m would equal 2d. Units are gone by now.
_CONFIG = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

logging.getLogger("math_verify").setLevel(logging.ERROR)


def _parsed(latex: str) -> Any:
    """Return the expression, or None if the text is not one. Other modes would settle for a part of the text."""
    found = parse(
        f"$${latex}$$",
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
    expected = {answer: _parsed(answer) for answer in answers}
    for answer in (answer for answer, parsed in expected.items() if parsed is None):
        raise RewardError(f"math-verify cannot read the task's answer {answer[:200]!r}; mend its LaTeX, or use a judge")
    if given is None or (value := _parsed(given)) is None:
        return None
    return any(
        verify(parsed, value, _decimal_places(parsed), timeout_seconds=NO_LIMIT, raise_on_error=True)
        for answer, parsed in expected.items()
        if not _in_other_bases(answer, given)
    )


# The first comparison builds the parser's tables, which should not count against a reward's time.
equals_any(r"\frac{\sqrt{4}}{2}", ["x + 1"])
