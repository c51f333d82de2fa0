"""What a search looks for, and a quick test that rules out most stored traces before their texts are listed."""

import re
import warnings
from collections.abc import Callable
from re import _parser  # pyright: ignore[reportAttributeAccessIssue]
from typing import Any

from ...configs.errors import UsageError
from ...schemas.encoding import whole_characters
from .passages import Passage

MAX_PATTERN_CHARACTERS = 10_000
MOST_CLUES = 6

Find = Callable[[int], tuple[int, int] | None]
"""Returns the start and the end of a text's first match at or after a position."""

# JSON may write these characters in another way, and ": " is put between an error's type and its message.
_NOT_AS_STORED = re.compile(r'["\\/\x00-\x1f]|:(?: |$)|^ ')
# Any character may be stored as \uXXXX.
_has_escapes = re.compile(rb"\\u").search
# If case is ignored, four other letters equal i, k or s. In UTF-8, each has one of these bytes.
_LIKE_ASCII = b"\xc4\xc5\xaa"


def _fold(text: str) -> str:
    """Return the text in lower case, with each character at its old position."""
    if text.isascii():
        return text.lower()
    return text.replace("İ", "i").replace("\u0131", "i").replace("\u017f", "s").lower().replace("ς", "\u03c3")


class Pattern:
    def __init__(self, text: str, is_regex: bool = False, ignore_case: bool = False) -> None:
        """Raises UsageError if the pattern is empty, too long or not a regular expression."""
        if not 0 < len(text) <= MAX_PATTERN_CHARACTERS:
            raise UsageError(f"give a pattern of 1 to {MAX_PATTERN_CHARACTERS:,} characters")
        if whole_characters(text) != text:
            raise UsageError("the pattern is not UTF-8 text, as all traces are; check your terminal's encoding")
        text = text.replace("\r\n", "\n")
        self._regex = _compile(text, ignore_case) if is_regex else None
        if self._regex:
            tree = _parser.parse(text, self._regex.flags)
            self._folds, clues = bool(self._regex.flags & re.IGNORECASE), _required(tree)
            clues = [_fold(_longest_plain(it)) for it in clues] if self._folds else clues
        else:
            self._folds, clues = ignore_case, [_fold(text) if ignore_case else text]
            self._text = clues[0]
        # A stored line break may be CRLF.
        clues = [max(it.split("\n"), key=len) for it in clues]
        self._clues = clues if all(clues) else []
        """Each match holds one of these texts. There are none if nothing is known of the matches."""
        stored = [max(_NOT_AS_STORED.split(it), key=len) for it in self._clues]
        stored = [_longest_plain(it) for it in stored] if self._folds else stored
        self._json_clues = stored if all(stored) else []
        self._stored_clues = [it.encode(errors="replace") for it in self._json_clues]

    def may_be_in(self, lines: bytes) -> bool:
        """Return False only if no text in this JSON can match."""
        if not self._stored_clues:
            return True
        searched = lines.lower() if self._folds else lines
        for clue in self._stored_clues:
            if clue in searched:
                return True
        return bool(_has_escapes(lines)) or (self._folds and any(byte in lines for byte in _LIKE_ASCII))

    def may_be_in_part(self, json: str) -> bool:
        """Like `may_be_in`, for a part of a trace that is JSON, such as a tool call's arguments."""
        searched = _fold(json) if self._folds else json
        for clue in self._json_clues:
            if clue in searched:
                return True
        return not self._json_clues or "\\u" in json

    def candidates(self, passages: list[Passage]) -> list[Passage]:
        """Return the passages that may match. This is much quicker than to try each."""
        if len(self._clues) != 1:
            return [it for it in passages if not self._clues or self._has_a_clue(it[2])]
        [clue] = self._clues
        if self._folds:
            return [it for it in passages if clue in (it[2].lower() if it[2].isascii() else _fold(it[2]))]
        return [it for it in passages if clue in it[2]]

    def _has_a_clue(self, text: str) -> bool:
        return any(map((_fold(text) if self._folds else text).__contains__, self._clues))

    def finder(self, text: str) -> Find:
        if regex := self._regex:
            return lambda position: (match := regex.search(text, position)) and match.span()
        find, wanted = (_fold(text) if self._folds else text).find, self._text
        return lambda position: (start, start + len(wanted)) if (start := find(wanted, position)) >= 0 else None


def _compile(text: str, ignore_case: bool) -> re.Pattern[str]:
    if posix := re.search(r"\[:(?:alnum|alpha|blank|digit|lower|punct|space|upper|xdigit):\]", text):
        raise UsageError(f"Python's regular expressions have no {posix[0]}; use \\d, \\s, \\w or a range such as a-z")
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(text, re.MULTILINE | (re.IGNORECASE if ignore_case else 0))
    except (re.error, RecursionError, OverflowError) as error:
        raise UsageError(
            f"the pattern is not a regular expression ({error}); fix it, or search for it as text"
        ) from None


def _longest_plain(text: str) -> str:
    """Return the longest part that has no letter with a case, apart from those of ASCII."""
    marked = "".join(it if it.isascii() or it.lower() == it.upper() else "\0" for it in text)
    return max(marked.split("\0"), key=len)


def _required(tree: Any) -> list[str]:
    """Return texts of which each match of the parsed expression holds one, or an empty list if none is known."""
    choices, run = [], ""
    for operation, argument in [*tree, (None, None)]:
        if operation is _parser.LITERAL:
            run += chr(argument)
            continue
        choices, run = [*choices, [run]], ""
        if operation is _parser.SUBPATTERN and not argument[1] and not argument[2]:  # A group with no flags of its own.
            choices.append(_required(argument[3]))
        elif operation is _parser.BRANCH and all(branches := [_required(it) for it in argument[1]]):
            choices.append([text for branch in branches for text in branch])
    usable = [texts for texts in choices if 0 < len(texts) <= MOST_CLUES and all(texts)]
    return max(usable, key=lambda texts: min(map(len, texts)), default=[])
