"""Writes numbers and counts for people, and sorts ids as people expect."""

import math
import re

_DIGITS = re.compile(r"([0-9]+)")


def number(value: float, sign: str = "") -> str:
    """Format a reward or a metric briefly, but never as a whole number that it is not: 0.333, 0.9996, 1,234,567."""
    # This drops the noise of floating-point sums, and the sign of -0.0. A large number needs all its digits.
    value = (float(f"{value:.14g}") if abs(value) < 1e11 else value) + 0.0
    if value and not 1e-9 <= abs(value) < 1e15:
        return f"{value:{sign}.3g}"
    gap = abs(value - round(value))
    # Under 1, three significant digits of the gap to 0 or to 1 are kept. Above, one digit of the gap is enough.
    decimals = max(3, (2 if abs(value) < 1 else 0) - math.floor(math.log10(gap))) if gap else 1
    return f"{value:{sign},.{decimals}f}".rstrip("0").rstrip(".")


def fixed(value: float | None, sign: str = "") -> str:
    """Format a mean with three decimals, so that a column lines up. Near a whole number, `number` gives more."""
    if value is None:
        return ""
    is_near_whole = 0 < abs(round(value, 12) - round(value)) <= (0.01 if abs(value) < 0.5 else 0.0005)
    return number(value, sign) if is_near_whole or abs(value) >= 1000 else f"{round(value, 12) + 0.0:{sign}.3f}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def natural_order(text: str) -> list[str | tuple[int, str]]:
    """Return a key that sorts q-2 before q-10."""
    parts = _DIGITS.split(text)
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part for index, part in enumerate(parts)]
