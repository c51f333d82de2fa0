"""Removes the thinking that a model's server left in the text of a reply."""

import re
from bisect import bisect_left

_NAME = r"(?:(?:(?!end_)[a-z]{1,12}[:_])?think(?:ing)?|thoughts?|reasoning)"
_MARK_STARTS = "<[◁"  # Most replies have none of these, which `in` finds out far sooner than a search.
# A group's name is the kind of mark and its family. Only a mark of the same family closes a block.
_MARK = re.compile(
    rf"""
    (?=[{re.escape(_MARK_STARTS)}]) (?:
      (?P<open_reasoning> <reasoning> ) | (?P<close_reasoning> </reasoning> )
    | (?P<open_think> <\|?{_NAME}\|?> | ◁think▷ | (?-i:\[THINK\]) | <\|(?:begin_of_thought|start_thinking)\|> )
    | (?P<close_think> <\|?/{_NAME}\|?> | ◁/think▷ | (?-i:\[/THINK\]) | <\|(?:end_of_thought|end_thinking)\|> )
    | (?P<open_channel> (?:<\|start\|>assistant)? <\|channel\|>analysis<\|message\|> | <\|channel>thought )
    | (?P<close_channel> (?:<\|start\|>assistant)? <\|channel\|>final<\|message\|> | <channel\|> )
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A fence ends its line. One that opens a block may name a language.
_FENCE = re.compile(r"(?<![`~])(?P<fence>`{3,9}|~{3,9})(?P<language>[\w+#.-]{0,30})[ \t\r]*+$", re.MULTILINE)
# A quote that follows a word closes a quotation, as in `it is "Paris"</think>"Paris"`.
_OPENING_QUOTE = re.compile(r"""(?:\A|[\s(\[{=,:+])[rbf]{0,2}["'\u2018“]{1,3}\Z""")
_CLOSING_QUOTES = ('"', "'", "\u2019", "”")
# Marks around the answer itself, in formats that also mark the thinking.
_ANSWER_MARK = re.compile(r"<\|(?:(?:begin|end)_of_solution|(?:START|END)_(?:RESPONSE|TEXT)|return|end)\|>")
# A server that drops special tokens leaves only the names of gpt-oss's channels.
_BARE_CHANNELS = re.compile(r"\Aanalysis(?=\S).*assistantfinal", re.DOTALL)
# The first line that has text keeps its indentation, since it may be code.
_LEADING_SPACE = re.compile(r"\s*\n|[ \t]*")
_TAG_IN_PATTERN = re.compile(r"(?:[<◁]|\\\[)[\\/|?]{0,4}(?:\w{1,12}[:_])?(?:think|thought|reasoning)", re.IGNORECASE)


def names_thinking(pattern: str) -> bool:
    """Return whether a regular expression spells out a tag of thinking, as one that checks a reply's format does."""
    return bool(_TAG_IN_PATTERN.search(pattern))


def _is_quoted(mark: re.Match[str]) -> bool:
    """Return whether the mark follows a backtick that is not a fence's, or stands directly inside quotes."""
    text, (start, end) = mark.string, mark.span()
    if text.endswith("`", 0, start):
        return not text.endswith("```", 0, start)
    return text.startswith(_CLOSING_QUOTES, end) and bool(_OPENING_QUOTE.search(text, max(0, start - 6), start))


class _Code:
    """A text's fenced blocks, which are walked once from left to right."""

    def __init__(self, text: str) -> None:
        self._fences = list(_FENCE.finditer(text))
        self._next = 0
        self._opening: int | None = None
        self._closing: int | None = None

    def holds(self, position: int, answer_start: int, is_closing: bool) -> bool:
        """Return whether a closed block that opens in the answer holds the mark at this position."""
        fences = self._fences
        self._next = max(self._next, bisect_left(fences, answer_start, key=re.Match.start))
        while self._next < len(fences) and fences[self._next].start() < position:
            if self._opening != self._next:
                self._opening, self._closing = self._next, self._closing_of(self._next)
            if self._closing and fences[self._closing].start() > position:
                # With a fence left over, thinking left its block open, and what seems to close it opens the answer's.
                return not is_closing or (len(fences) - self._next) % 2 == 0
            self._next = (self._closing or self._next) + 1
        return False

    def _closing_of(self, opening: int) -> int | None:
        for index in range(opening + 1, len(self._fences)):
            if self._fences[index]["fence"].startswith(self._fences[opening]["fence"]):
                return None if self._fences[index]["language"] else index
        return None


def without_thinking(text: str) -> str:
    """Return the text without its blocks of thinking, such as `<think>...</think>`. Other text is unchanged.

    A block that is never closed, as when the model ran out of tokens, runs to the end. A closing mark with no opening
    one ends a block that began with the text, since many chat templates put the opening mark in the prompt. A mark
    that is only being quoted, as in the answer's code, is text.
    """
    has_mark = any(start in text for start in _MARK_STARTS) and _MARK.search(text)
    if not has_mark and not _BARE_CHANNELS.match(text):
        return text
    kept: list[str] = []
    family, position = None, bare.end() if (bare := _BARE_CHANNELS.match(text)) else 0
    code = _Code(text)
    for mark in _MARK.finditer(text, position):
        kind, _, its_family = (mark.lastgroup or "").partition("_")
        if _is_quoted(mark) or (not family and code.holds(mark.start(), position, is_closing=kind == "close")):
            continue
        if kind == "open" and not family:
            kept.append(text[position : mark.start()])
            family = its_family
        elif kind == "close" and family in (None, its_family):
            kept = kept if family else []
            space = _LEADING_SPACE.match(text, mark.end())
            family, position = None, space.end() if space else mark.end()
    if not family and not position:
        return text
    kept += [] if family else [text[position:]]
    pieces = (_ANSWER_MARK.sub("", piece).rstrip() for piece in kept)
    return "\n".join(filter(None, pieces))
