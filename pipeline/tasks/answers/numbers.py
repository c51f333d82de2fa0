"""Reads the number that a reply or a task's answer gives. A piece of an expression is never taken for it."""

import re
from decimal import Decimal
from typing import NamedTuple

from .lazy_pattern import Substitutions, lazy_pattern
from .marks import (
    LONGEST_LINE,
    MOST_MARKS,
    SEARCHED_CHARACTERS,
    UNSPACED,
    Mark,
    first_clause,
    first_sentence,
    marks_in,
)

PLAIN_NUMBER = lazy_pattern(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
SPREADSHEET_ERROR = lazy_pattern(r"#(?:[A-Z][A-Z/0_]*[!?]|N/A|GETTING_DATA)|Err:\d+")
# A spreadsheet's accounting format writes -7 as (7) or as 7-.
_ACCOUNTING = lazy_pattern(r"[$€£¥₹]? ?(?:\([$€£¥₹]?\d[\d,]*(?:\.\d+)?\)|\d[\d,]*(?:\.\d+)?-)")

_LETTER = rf"[^\W\d_{UNSPACED}]"
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d\ufe63", "-")
    | {"\uff0e": ".", "\u066b": ".", "\u066c": ",", "\uff0f": "/", "\u2044": "/", "\uff1d": "=", "≈": "="}
    | dict.fromkeys("\u00d7·⋅", "*")
)
_UNIT = r"(?:[kcdmnµμ]?m|[mnµμ]?s|[km]?g|ft|in|yd|mi|hr?|L|K|(?!sin|cos|tan|log)[A-Za-z]{3,12})"
_POWER = rf"(?:(?:\^|\*\*) ?(?:\{{ ?-?\d ?\}}|\(-?\d\)|-?\d)|[{_SUPERSCRIPTS}]+)"
# Each step takes away notation that does not change a number's value.
_STEPS = Substitutions(
    (r"(?<=\d)(?:\{,\}|,\\! ?|(?:\\[, ]|[\u2009\u202f\u00a0'\u2019])(?=\d{3}(?!\d)))", ","),
    (r"(?<![\w.,^/])\d{1,3}(?: \d{3}(?![\d/]))+", lambda number: number[0].replace(" ", ",")),
    (r"\^ ?\{? ?(?:\\circ|(?:\\text\{)?(?:st|nd|rd|th)\b\}?) ?\}?|\\degree", "°"),
    (rf"(?:\\(?:text|mathrm|mbox)\{{([^{{}}\d]+)\}}|(?<![A-Za-z\\])({_UNIT})){_POWER}", r" \1\2 "),
    (r"(?<= )([kcm]?m|s|h|L|kg|mol|K)-[1-3]\b", r"\1"),
    (r"(?<=\d) (?:over|divided by) (?=\d)", "/"),
    (r"(?<=\d) times (?=\d|pi\b)", "*"),
    (r" to the power (?:of )?", "^"),
    (r"(?<=\w)\\?[$€£¥₹](?=\d)", " "),
    (r"([-+*] ?[\d.]{1,20}), which (?:is|equals|gives) (?=-?\d)", r"\1 = "),
    (r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox|boxed|fbox|operatorname|bm) ?\{([^{}]*)\}", r" \1 "),
    (r"\\(?:times|cdot|ast)(?![a-z])", "*"),
    (r"\\(?:approx|simeq)", "="),
    (r"\\?[$€£¥₹]|\\!|\\(?:left|right|displaystyle)(?![a-z])|\b(?:USD|EUR|GBP|INR|Rs\.?)(?=\d)", ""),
    (r"\\[][() ,;:]|\\q?quad|[~&`\t\u00a0\u2009\u202f]", " "),
    (r"(?<=[\d)])\*\*(?=[-(]?\d)|(?<=[\d)]) \*\* (?=[-(]?\d)", "^"),
    (r"\*{2,}|\\(?=%)", ""),
    (r"(?:\b[Nn]egative |[负負]|零下|マイナス)(?=\d)", " -"),
    (r"  +", " "),
)
_DIGITS = r"(?:\d{1,3}(?:(?:,\d\d)*,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_NUMBER = lazy_pattern(
    rf"""
    (?= [-\d\\.] )   # this only makes the search quick
    (?P<sign> (?<![^\W{UNSPACED}]) (?<![)}}]) - )?   # after a word or a digit, a dash is not a minus sign
    (?:
        (?: (?P<whole>\d+) [ ]? )?? \\[dtc]?frac [ ]?
            (?: \{{ [ ]? (?P<top>-?{_DIGITS}) [ ]? \}} | (?P<top_digit>\d) ) [ ]?
            (?: \{{ [ ]? (?P<bottom>{_DIGITS}) [ ]? \}} | (?P<bottom_digit>\d) )
      | (?: (?P<mixed>\d+) [ ] )? (?P<over>{_DIGITS}) [ ]?/[ ]? (?P<under>{_DIGITS})
      | (?P<digits> {_DIGITS} | (?<![^\W{UNSPACED}]) (?<!\.) \.\d+ )
        (?: [eE] (?P<exponent>[-+]?\d{{1,3}}) (?!\w)
          | [ ]?[*x][ ]?10 (?P<power> \^ (?: [{{(][-+]?\d{{1,3}}[)}}] | [-+]?\d{{1,3}}(?!\d) )
                                    | ⁻?[{_SUPERSCRIPTS[:-1]}]{{1,3}} ) )?
    )
    """,
    re.VERBOSE,
)
_POWER_DIGITS = str.maketrans(_SUPERSCRIPTS, "0123456789-", "^{}()")
_FUNCTION = r"(?:sqrt|cbrt|log|ln|exp|(?:arc)?(?:sin|cos|tan)|cot)"
_VARIABLE = r"(?<![\w'/])[b-z](?!\w)"
_OPERAND = rf"(?:[\d)}}π!]|{_VARIABLE}|\b(?:pi|infty))"
_HARMLESS_COMMAND = r"(?:[Rr]ightarrow|Longrightarrow|implies|to|therefore|sim|mu|Omega|end|checkmark)(?![a-z])"
_ENDS_IN_EXPRESSION = lazy_pattern(
    rf"""(?:
        [\^√∛∜π±÷] [ (]* | [^\W_]_ | \w/ | \d[:.x] | \d[ ]x[ ] | \}} | \b{_FUNCTION} [ ]? | \broot[ ]of[ ]
      | {_OPERAND} [ ]? (?: [+*/] | (?<=[ ])- | (?<!\d)- ) [ (]* | \b[ax] [ ]? [-+] [ ]?
      | {_VARIABLE} [ ]? (?: [<>]=? | [≤≥≠] ) [ ]?
      | \\ (?!{_HARMLESS_COMMAND}) [a-zA-Z]+ [ (\[]*
      | [(\[] [^][(),\s]+ (?: ,[ ]?[^][(),\s]+ )* ,[ ]?   # a point or an interval
      | (?<![\d,]) \d+ , (?=\Z)                           # a decimal comma, or a pair
    ) \Z""",
    re.VERBOSE,
)
_CONTINUES_EXPRESSION = lazy_pattern(
    rf"""
      [abeiknrtxyz] (?![^\W{UNSPACED}]) | _\{{?\d | [:.-]\d | ,\d+(?![\d,]) | \((?![a-z]{{3}})
    | \.?\\(?:overline|bar|dot) | ,[ ]?[-+]?(?:\\[a-z]|[∞π√])
    | \)? [ ]? (?:
          [\^√∛∜π±÷¼-¾⅐-⅞{_SUPERSCRIPTS}] | (?:pi|{_FUNCTION}|squared|cubed|factorial)\b
        | \\ (?!{_HARMLESS_COMMAND}) [a-zA-Z] | x[ ]?\d
        | [-+*/] [ ]? (?: [\d(\\√π] | [eiknxyz]\b | (?:pi|{_FUNCTION})\b ) )
    """,
    re.VERBOSE,
)
_BRACKET = lazy_pattern(
    rf"(?P<argument>\\begin\{{.?matrix\}}|(?:[\^_}}\]]|\\[a-zA-Z]*) ?\{{|(?:[\^√]|{_FUNCTION}|\b[a-z])\()|[{{(]|[)}}]"
)
_NAME = lazy_pattern(rf"(?<!\\)(?<!{_LETTER}){_LETTER}+\Z")
_WORD = lazy_pattern(rf"(?<![\\\w]){_LETTER}{{4}}|[{UNSPACED}]")
_EQUATION = lazy_pattern(r"[a-z][^=]{0,80}[-+][^=]{1,80}= ?0\Z")
_DIGIT = lazy_pattern(r"\d")
_GOES_ON_CALCULATING = lazy_pattern(r"\d(?: [a-z]+){0,2} (?:times|plus|minus|(?:multiplied|divided) by) ")
_RUNS_ON = lazy_pattern(rf"\d%?(?: (?!(?:per|an?|each|in) ){_LETTER}+){{3}}")
_LEADS_TO_RESULT = lazy_pattern(
    r"\A(?:(?! and | or )[^,;])*= ?\Z|\. [A-Z]|(?:[^\W\d]+\W+){4}"
    r"|\b(?:is|are|was|be|has|have|equals|gives|gets?|mak(?:es|ing)|leav(?:es|ing)|so|thus|therefore|total)\b"
)
_PLAIN_WORDS = r"(?:(?!to the power )[A-Za-z',.:;!?]++(?<![Nn]egative) )*+"
_PROSE = lazy_pattern(_PLAIN_WORDS)
_NO_NOTATION = lazy_pattern(_PLAIN_WORDS + r"[0-9]+\.?")
_CONTEXT = 40
_MOST_NUMBERS = 4


class _Found(NamedTuple):
    value: Decimal | None
    """None for a piece of an expression."""
    is_fraction: bool
    start: int
    end: int


_NOT_A_NUMBER = _Found(None, False, 0, 0)


def given_number(text: str) -> Decimal | None:
    """Return the number that the text marks as its answer, or else its last number.

    Return None if there is no number, or if that answer is an expression, such as a root or a multiple of pi.
    """
    if len(text) < LONGEST_LINE and PLAIN_NUMBER.fullmatch(text):
        return Decimal(text)
    return (_marked(text) or _last(text) or _NOT_A_NUMBER).value


def expected_number(text: str) -> Decimal:
    """Return the number in a task's answer. Raises ValueError if it has none, or is not simply one, as "3/4" is not."""
    text = text.strip()
    # Most answers are a number alone, or end as GSM8K's do, and a task file may have a million of them.
    if PLAIN_NUMBER.fullmatch(ending := text.rpartition("\n#### ")[2]):
        return Decimal(ending)
    if SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"{text!r} is a spreadsheet's error; mend that cell, or for a symbolic answer use `math`")
    if _ACCOUNTING.fullmatch(text):
        raise ValueError(f"{text!r} may or may not be a negative number; write it like -1,234.5, or with no sign")
    found = _marked(text) or (None if _is_ambiguous(text) else _last(text))
    if not found or found.value is None or found.is_fraction:
        problem = "is not one number; write it like -1,234.5" if _DIGIT.search(text) else "has no number in it"
        raise ValueError(f'{text[:60]!r} {problem}. For fractions, roots and other symbolic answers use fn = "math"')
    return found.value


def _is_ambiguous(answer: str) -> bool:
    """Return whether an answer sets several numbers side by side, rather than working its way to the last one."""
    if "\n" in answer or len(answer) > LONGEST_LINE:
        return False
    if re.fullmatch(r"\d+(?: [1-9]\d*)+", answer):  # "100 200" may be a list.
        return True
    if len(_numbers(plain := _plain(answer))) < 2:
        return False
    *_, previous, last = _NUMBER.finditer(plain)
    is_algebra = re.search(_VARIABLE + r"|\d[a-z]\b", plain) and not _WORD.search(plain)
    return bool(is_algebra) or not _LEADS_TO_RESULT.search(plain[previous.end() : last.start()])


def _marked(text: str) -> _Found | None:
    text = text[-SEARCHED_CHARACTERS:]
    marks = [mark for mark in marks_in(text) if not _opens_working(mark, text)]
    for mark in marks:
        if found := _enclosed(mark.text) if mark.kind == "enclosed" else _leading(mark.text):
            return found
    return next(filter(None, (_in_sentence(mark, text) for mark in marks if mark.kind == "label")), None)


def _opens_working(mark: Mark, text: str) -> bool:
    """Return whether a weak mark is followed by a step of the working, as in "Answer: 16 eggs are laid. She..."."""
    if mark.trust == "firm" or not (sentence := first_sentence(mark.text)):
        return False
    plain, later = _plain(sentence), text[mark.start :].partition(sentence)[2]
    clause = first_clause(plain)
    if (step := _GOES_ON_CALCULATING.search(clause)) and "=" not in clause:
        return bool(_DIGIT.search(plain, step.end()) or _DIGIT.search(later))
    if mark.kind != "label" or _DIGIT.search(text, 0, mark.start):
        return "=" in later and bool(_RUNS_ON.search(clause))
    # Many replies open with "Answer:" and then work the problem, so there it takes less to show more working.
    if "=" in plain:
        return "=" in later or bool(_DIGIT.search(later.partition("\n\n")[0]))
    return bool(_DIGIT.search(later) and (_RUNS_ON.search(clause) or len(_numbers(clause)) > 1))


def _enclosed(text: str) -> _Found:
    for mark in marks_in(text):
        if mark.kind != "enclosed" and (found := _leading(mark.text)):
            return found
    plain = re.sub(r"\A- ", "-", _plain(text[-LONGEST_LINE:]).strip())
    if _WORD.search(plain):
        return _leading(plain) or _last(text) or _NOT_A_NUMBER
    if _EQUATION.search(plain):
        return _NOT_A_NUMBER
    numbers = _numbers(plain := plain.rpartition("=")[2])
    # Here "!" is a factorial, not an exclamation.
    return numbers[0] if len({found.value for found in numbers}) == 1 and "!" not in plain else _NOT_A_NUMBER


def _leading(text: str) -> _Found | None:
    """Return the number that the text opens with, or the result of the sum that it opens with."""
    plain = _plain(text).strip()
    if _WORD.match(plain.lstrip("*_\"'(")) or re.match(rf"{_LETTER}+ {_LETTER}", plain):
        return None
    clause = first_clause(plain)
    numbers = _numbers(result := clause.rpartition("=")[2])
    if not numbers:
        return _NOT_A_NUMBER if re.match(r"\\[a-z]|π", result) else None
    if (
        "=" not in clause
        and re.search(rf"{_LETTER}{{2}} ", result[: numbers[0].start])
        and numbers[0].value is not None
    ):
        return None
    first, *others = numbers
    joiner = result[first.end : others[0].start].strip() if others else None
    if joiner in ("or", "and", "to") or (joiner == "," and not _WORD.search(result, others[0].end)):
        is_restated = others[0].value == first.value or others[0].is_fraction or "%" in result
        return first if is_restated else _NOT_A_NUMBER
    return first


def _in_sentence(mark: Mark, text: str) -> _Found | None:
    """Return the number in a sentence such as "Answer: She earns $18", which is the bold one or else the last.

    A label that no working comes before may only open the reply, so there only a bold number counts.
    """
    sentence = first_sentence(mark.text)
    bold = _last(" ".join(sentence.split("**")[1::2]))
    return bold or (_last(sentence) if _DIGIT.search(text, 0, mark.start) else None)


def _last(text: str) -> _Found | None:
    """Return the text's last number. Only the lines near it are parsed."""
    backwards, position = text[-SEARCHED_CHARACTERS:][::-1], 0
    for _ in range(MOST_MARKS):
        if not (digit := _DIGIT.search(backwards, position)):
            break
        end = len(text) - digit.start()
        line = text[max(0, end - LONGEST_LINE) : end].rpartition("\n")[2]
        rest = text[end : end + _CONTEXT].partition("\n")[0]
        if numbers := _numbers(_plain(_without_far_prose(line) + rest), only_last=True):
            is_cut = len(line) == LONGEST_LINE and numbers[-1].start < _CONTEXT
            return _NOT_A_NUMBER if is_cut else numbers[-1]
        position = digit.start() + len(line)
    return None


def _without_far_prose(line: str) -> str:
    """Drop the line's first words, if they are plain and far from any notation. They cannot change what it means."""
    prose = _PROSE.match(line)
    return line[line.rfind(" ", 0, max(0, prose.end() - _CONTEXT - 8)) + 1 :] if prose else line


def _plain(text: str) -> str:
    return text if _NO_NOTATION.fullmatch(text) else _STEPS.apply(text.translate(_CHARACTERS))


def _numbers(plain: str, only_last: bool = False) -> list[_Found]:
    """Return a line's first few numbers, or its last one. Digits that end a name, as in CO2, are not a number."""
    numbers: list[_Found] = []
    matches = list(_NUMBER.finditer(plain))
    for match in (matches[::-1] if only_last else matches)[:MOST_MARKS]:
        start, end = match.span()
        before = plain[max(0, start - _CONTEXT) : start]
        is_piece = _ENDS_IN_EXPRESSION.search(before) or _CONTINUES_EXPRESSION.match(plain, end)
        if not is_piece and not match["sign"] and _NAME.search(before.rstrip("0123456789")):
            continue
        value = None if is_piece or _is_in_argument(plain[:start]) else _value(match)
        numbers.append(_Found(value, not match["digits"], start, end))
        if only_last or len(numbers) == _MOST_NUMBERS:
            break
    return numbers


def _is_in_argument(before: str) -> bool:
    """Return whether the text leaves open the argument of a function, a power, a matrix or a LaTeX command."""
    if "(" not in before and "{" not in before:
        return False
    opened: list[bool] = []
    before = re.sub(r"\\end\{.?matrix\}", ")", before)
    for bracket in _BRACKET.finditer(before):
        if bracket[0] in ")}" or bracket[0].startswith("}"):
            del opened[-1:]
        if bracket[0] not in ")}":
            opened.append(bool(bracket["argument"]))
    return any(opened)


def _value(match: re.Match[str]) -> Decimal | None:
    def part(*names: str) -> Decimal:
        return Decimal(next(filter(None, map(match.group, names)), "0").replace(",", ""))

    if match["digits"]:
        exponent = match["exponent"] or (match["power"] or "0").translate(_POWER_DIGITS)
        value = Decimal(f"{match['digits'].replace(',', '')}e{exponent}")
    elif bottom := part("bottom", "bottom_digit", "under"):
        value = part("whole", "mixed") + part("top", "top_digit", "over") / bottom
    else:
        return None
    return value.copy_negate() if match["sign"] else value
