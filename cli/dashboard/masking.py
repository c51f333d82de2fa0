"""Hides what differs between any two rollouts, such as the ids of calls and the paths of boxes."""

import re
from collections.abc import Iterable

MASK = "\0"
SEARCHED_CHARACTERS = 1_500_000
"""How much of a pair of rollouts is searched. Past that, only the start and the end of each long text are."""
LEAST_CHARACTERS = 100

_IDS = re.compile(
    # A box's folder, also as Claude Code spells it in the name of another folder.
    r"rs-scratch-[\w-]{8}[/-]box-[\w-]{8}"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|I[Dd]: [0-9a-f]{6,}\b"
    r"|127\.0\.0\.1:[3-6]\d{4}\b"
)
_TIMES = re.compile(
    r"\b\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*"
    r"|\b[A-Z][a-z]{2} [ \d]\d \d\d:\d\d[\d:]*"
    r"|\b\d{1,9}\.\d{1,9} ?(?:s|ms|seconds)\b"
    r"|(?:_ms|Ms)\"?: \d+"
)
_DATE = re.compile(r"\b\d{4}-\d\d-\d\d\b")
_LONG_WORD = re.compile(r"[\w-]{6,}")


def searched_length(lengths: Iterable[int]) -> int:
    """Return how much of each end of a text can be searched, given the lengths of all the texts."""
    left, ordered = SEARCHED_CHARACTERS, sorted(lengths, reverse=True)
    while ordered and ordered[-1] * len(ordered) <= left:
        left -= ordered.pop()
    return max(LEAST_CHARACTERS, left // len(ordered) // 2) if ordered else SEARCHED_CHARACTERS


class Mask:
    def __init__(self, box: str | None, call_ids: set[str]) -> None:
        self._box, self._call_ids = box, call_ids

    def apply(self, text: str, writer: str, length: int) -> str:
        """`writer` is the role that wrote the text. A time in the model's own words stays, as it may be the answer."""
        if len(text) <= 2 * length:
            return self._of_part(text, writer)
        start, end = self._of_part(text[:length], writer), self._of_part(text[-length:], writer)
        return start + self._without_box(text[length:-length]) + end

    def _of_part(self, text: str, writer: str) -> str:
        text = self._without_box(_IDS.sub(MASK, text))
        text = _LONG_WORD.sub(lambda word: MASK if word[0] in self._call_ids else word[0], text)
        text = text if writer == "assistant" else _TIMES.sub(MASK, text)
        # Agents tell their model today's date.
        return _DATE.sub(MASK, text) if writer in ("system", "user") else text

    def _without_box(self, text: str) -> str:
        return text.replace(self._box, MASK) if self._box else text
