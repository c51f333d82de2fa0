"""Reads a list or a table that a file stores as text, as a CSV cell must."""

import ast
import re
import warnings
from typing import Any

from ...schemas.encoding import decode

# Python's parser is slow, and takes much memory, on long input.
MAX_PYTHON_CHARACTERS = 2**16
# NumPy prints a list of texts with no commas, and Python would read that as one long text.
_TEXT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMPY_TEXTS = re.compile(rf"\[(?:(?:{_TEXT})\s*+)++\]")


def parse_cell(value: Any) -> Any:
    """Return the list or the table that the text spells, as JSON, Python or NumPy print it, or else the value."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    try:
        return decode(text)
    except ValueError:
        if len(text) > MAX_PYTHON_CHARACTERS:
            return value
    source = f"[{', '.join(re.findall(_TEXT, text))}]" if _NUMPY_TEXTS.fullmatch(text) else text
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of LaTeX's backslashes.
            parsed = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value
