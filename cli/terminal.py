"""Prints text from agents and users with control characters escaped, so that it cannot control the terminal."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str, width: int = 200) -> str:
    text = " ".join(text.split())
    # Cut the middle: an error message says what failed at its start, and a traceback says why at its end.
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def dollars(usd: float) -> str:
    """Format an amount with cents or, if it is under a dollar, with three significant digits."""
    decimals = 2 if usd >= 1 or usd <= 0 else min(2 - math.floor(math.log10(usd)), 8)
    return f"${usd:,.{decimals}f}"


def show(text: str = "") -> None:
    """Print a command's result to stdout."""
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(text: str) -> None:
    """Print a note or a warning to stderr."""
    # A log on a full disk must not end a run. Unlike `print`, this keeps no failed text for Python's last flush.
    with contextlib.suppress(OSError):
        data = f"{printable(text)}\n"
        if sys.stderr is not sys.__stderr__:  # A progress bar or a test has replaced it.
            print(data, end="", file=sys.stderr, flush=True)
        else:
            os.write(sys.stderr.fileno(), data.encode(sys.stderr.encoding, "backslashreplace"))


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(one_line(str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
