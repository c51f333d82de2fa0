r"""Finds the places where a text marks its answer, as `\boxed{18}` and "the answer is 18" do."""

import re
from collections import deque
from typing import Literal, NamedTuple, get_args

from .lazy_pattern import lazy_pattern

# These limits keep the cost of any reply linear in its length, and small.
SEARCHED_CHARACTERS = 2**20
LONGEST_ENCLOSED = 4000
LONGEST_LINE = 600
MOST_MARKS = 20
_LONGEST_LEAD_UP = 200

UNSPACED = (
    "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
"""The letters of the scripts that need no space around a word, such as Chinese and Thai, for a character class."""


Trust = Literal["firm", "plain", "hedged"]
"""A box, a tag, `####` or "final answer" is firm. "If it were night, the answer would be" is hedged."""


class Mark(NamedTuple):
    kind: Literal["enclosed", "label", "phrase"]
    """A box or a tag says where the answer ends. A label ("Answer:") or a phrase ("the answer is") does not."""
    text: str
    """What the mark encloses, or the rest of its line."""
    start: int
    trust: Trust = "firm"


_BOX = lazy_pattern(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}")
_BRACE = lazy_pattern(r"\\.|[{}]", re.DOTALL)
_UNBRACED = lazy_pattern(r"[^\s$]{1,100}")
_BETWEEN_BOXES = lazy_pattern(
    r"(?:[\s$]|\\[][() ,;]|\\q?quad|\\text\{|\})*(?:,|\b(?:or|and)\b)(?:[^\w=]|\\\w+|or|and)*"
)
_TAG = lazy_pattern(
    r"[<\[](?:(/?)(?:final[_-]?)?(?:answer|choice)|\|(?:begin|(end))_of_box\|)(?:>|\](?!\())", re.IGNORECASE
)
_HASHES = lazy_pattern(r"####(?<!#####)[ \t]*+(?!#)")
_WORDS = lazy_pattern(
    r"""
    (?: answer | \bans(?=:) | antwort | respuesta | resposta | réponse | risposta | ответ | 答案 | 答え | 正解 | 정답 )
    (?:
        (?P<label> [*_"']{0,3} [ ]? [:=\uff1a] | (?<=answer) [*_]{0,3} [ ]{0,3} (?=\n) | [ ]-(?=[ ]) )
      | [*_]{0,3} (?: [ ]to[ ]th[\w ]{1,30}? | [ ](?:here|then|choice|option) )?
        [ ] (?: is | (?:would|should|must|will)[ ]be | ist | lautet | es | est | é | è ) \b [*_]{0,3} [ ]? :?
      | (?<![a-z]) (?: 应该?)? [是为為は은] [:\uff1a]?
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Every match of _WORDS has one of these, which are much quicker to look for.
_PARTS_OF_WORDS = ("ans", "antwort", "respuesta", "sposta", "réponse", "ответ", "答", "正解", "정답")
_CLAUSE_START = lazy_pattern(r"[.?!]\W*\s|[\n;。]|\b(?:but|however|so|therefore|thus|hence)\b")
# These two are searched in the words that lead up to a statement.
_DISOWNED = lazy_pattern(
    r"""\b(?: wrong | incorrect | tempting | naive | if | whether | unless | suppose | assume | assuming
      | (?:many|some|people|students|they|might|tempt\w+[ ]to) [ ] (?:\w+[ ])? (?:think|believe|say|guess)
      | (?:i|we) [ ] (?:\w+[ ])? thought
    ) (?:[ ]that)? (?:[ ](?:the|my|our))? (?:[ ](?:correct|right|best))? [ ]$""",
    re.VERBOSE,
)
_HEDGED = lazy_pattern(
    r"\b(?:if|unless|suppose|otherwise|at first|initially)\b|\b(?:an?|another|common|obvious) (?:\w+ )?$"
)
_SUPPOSES = lazy_pattern(r"\b(?:if|unless|suppose|otherwise|with|without|had|were|case)\b")
_FINAL = lazy_pattern(r"(?:final[ _]|最终|最終)$")
_HEADING = lazy_pattern(r"(?:\A|\n)[#* ]*(?:final )?$")
_LEAD_IN = lazy_pattern(
    r"""(?: [\s:,>] | \*+(?=\s) | (?: therefore | thus | then | clearly | simply | just | indeed | still | actually
        | probably | (?:most[ ])?likely | definitely | approximately | about | roughly | exactly | equal[ ]to ) \b )*+
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_ITEM = lazy_pattern(r"[*_]*\d+[.):][*_]* +\S")
_HEADING_WORDS = lazy_pattern(r"(?<![\\\w{])[^\W\d_]{2}|\d ?=")
_DISPLAY = lazy_pattern(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_SENTENCE_END = lazy_pattern(r"(?<!\\)[.?!][*_$]*(?:\s+(?=[^\sa-z])|$)|[。\n]")
_CLAUSE_END = lazy_pattern(
    r"[,;] +(?=[^\W\d]{2}|a )| \(| (?:because|since|as|where|when|which|if|so|for|with)\b|\uff0c\D"
)


def marks_in(text: str) -> list[Mark]:
    """Return the text's marks, the most trusted first.

    Firm marks come first, then plain ones, then hedged ones. Within each group a later mark comes first.
    """
    text = text[-SEARCHED_CHARACTERS:]
    marks = [*_boxes(text), *_tags(text), *_hashes(text)]
    has_words = any(map(text.casefold().__contains__, _PARTS_OF_WORDS))
    for found in deque(_WORDS.finditer(text) if has_words else (), MOST_MARKS):
        before = text[max(0, found.start() - 30) : found.start()].lower()
        is_heading = found["label"] is not None and not found["label"].strip("*_ ")
        if not (trust := trust_in(found)) or (is_heading and not _HEADING.search(before)):
            continue
        if _FINAL.search(before) and (trust == "plain" or "would" not in found[0]):
            trust = "firm"
        if line := _line_from(text, found.end()):
            marks.append(Mark("phrase" if found["label"] is None else "label", line, found.start(), trust))
    return sorted(marks, key=lambda mark: (get_args(Trust).index(mark.trust), -mark.start))


def trust_in(statement: re.Match[str]) -> Trust | None:
    """Return how far the writer means words such as "answer is", or None for a view that the writer does not hold."""
    text, (start, end) = statement.string, statement.span()
    lead_up = _CLAUSE_START.split(text[max(0, start - _LONGEST_LEAD_UP) : start].lower())[-1]
    if _DISOWNED.search(lead_up):
        return None
    # "Would be" is only polite, unless a condition stands before it or after it.
    if "would" in statement[0]:
        if _SUPPOSES.search(lead_up) or " if " in first_sentence(text[end : end + _LONGEST_LEAD_UP]):
            return "hedged"
    elif lead_up.lstrip("* ").startswith(("wait", "actually")):
        return "plain"  # In "Wait, if we count the tax, the answer is", the writer takes the condition to hold.
    return "hedged" if _HEDGED.search(lead_up) else "plain"


def first_sentence(text: str) -> str:
    return text[: end.start()] if (end := _SENTENCE_END.search(text)) else text


def first_clause(text: str) -> str:
    """Return the start of the text, up to the end of its sentence or to a remark such as "because..."."""
    text = first_sentence(text)
    return text[: end.start()] if (end := _CLAUSE_END.search(text)) else text


def _line_from(text: str, start: int) -> str:
    """Return the line or the displayed formula that follows a mark, or "" if it begins a numbered list."""
    rest = text[start : start + LONGEST_LINE]
    lead_in = _LEAD_IN.match(rest)
    skipped, rest = (lead_in[0], rest[lead_in.end() :]) if lead_in else ("", rest)
    if "\n" in skipped and _LIST_ITEM.match(rest):
        return ""
    return " ".join(display[0].split()) if (display := _DISPLAY.match(rest)) else rest.partition("\n")[0].strip()


def _boxes(text: str) -> list[Mark]:
    """Return the last box that holds something. Boxes that are joined by a comma, "and" or "or" count as one list."""
    contents: list[str] = []
    first = len(text)
    for box in reversed(deque(_BOX.finditer(text), MOST_MARKS)):
        content, end = _argument(text, box.end())
        if not content.strip(" .…"):
            continue
        if contents and not (0 <= first - end <= 30 and _BETWEEN_BOXES.fullmatch(text, end, first)):
            break
        contents, first = [content.strip(), *contents], box.start()
    return [Mark("enclosed", ", ".join(dict.fromkeys(contents)), first)] if contents else []


def _argument(text: str, start: int) -> tuple[str, int]:
    """Return the argument of a LaTeX command and where it ends. It is "" if its brace never closes."""
    if not text.startswith("{", start):
        word = _UNBRACED.match(text, start)
        return (word[0].rstrip(".,"), word.end()) if word and not word[0][:3].isalpha() else ("", start)
    depth = 0
    for brace in _BRACE.finditer(text, start, start + LONGEST_ENCLOSED):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()], brace.end()
    return "", start


def _tags(text: str) -> list[Mark]:
    """Return the last answer tag that holds something. It may be left open, since its end is often a stop sequence."""
    end = len(text)
    for tag in reversed(deque(_TAG.finditer(text) if "<" in text or "[" in text else (), MOST_MARKS)):
        is_closing = tag[1] or tag[2]
        content = text[tag.end() : end].strip()[-LONGEST_ENCLOSED:]
        is_whole = end < len(text) or len(content.split()) <= 3
        if not is_closing and is_whole and content.strip(".…` "):
            return [Mark("enclosed", content, tag.start())]
        end = tag.start()
    return []


def _hashes(text: str) -> list[Mark]:
    """Return the lines that follow `####`, except headings, which have a word or a sum, and more text after them."""
    marks, end = [], len(text.rstrip())
    for hashes in deque(_HASHES.finditer(text), MOST_MARKS):
        line = text[hashes.end() : hashes.end() + LONGEST_LINE].partition("\n")[0].rstrip()
        is_last = hashes.end() + len(line) >= end
        if line and not _LIST_ITEM.match(line) and (is_last or not _HEADING_WORDS.search(line)):
            marks.append(Mark("phrase", line, hashes.start()))
    return marks
