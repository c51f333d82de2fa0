"""Finds the mathematical expression that a reply or a task's answer gives, as LaTeX. It does not parse it."""

import re
from string import ascii_lowercase

from .lazy_pattern import Substitutions, lazy_pattern
from .marks import LONGEST_ENCLOSED, UNSPACED, first_sentence, marks_in
from .numbers import SPREADSHEET_ERROR

_FORMULA = lazy_pattern(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)((?:\\.|[^$\n\\])+?)\$(?!\d)", re.DOTALL
)
_JOINER = lazy_pattern(r"\s*(?:,|,?\s*(?:and|or))\s*")
_GROUP = lazy_pattern(r"\\(?:text[a-z]*|mbox|mathrm|operatorname|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_NAMES = r"(?:sqrt|pi|log|ln|exp|(?:arc)?(?:sin|cos|tan)|cot|sec|csc|inf|infinity|or|and)"
_SHORT_WORDS = r"(?:[Ii][snft]|[Ss]o|[Ww]e|[Hh]e|to|of|be|by|as|at|on|my|no)"
_UNIT = r"(?:cm|km|kg|mm|ft|in|units|mph|km?ph|kWh|[kMG]?Hz|[kM]Pa|hrs|lbs|yds|rpm|ppm|tb?sp|pts)\b(?:\^\d|[²³])?"
_WORD = lazy_pattern(
    rf"(?<![\w^{{]){_UNIT}|"
    rf"(?<![\w^{{])(?!{_NAMES}\b)(?:[^\W\d_]{{3,}}|{_SHORT_WORDS})(?:'[a-z]+)?(?![\w^}}(])|[{UNSPACED}。]+"
)
_LETTERS = lazy_pattern(rf"(?<![^\W\d])(?!{_UNIT})[a-zA-Z]{{3,}}(?![^\W\d])")
_LETTER_UNIT = lazy_pattern(r"\A(-?[\d.,]+) [mgshL](?:/[sh])?(?:\^\d)?\Z")
_VALUE = lazy_pattern(r"\d|π|∞|\\[a-zA-Z]")
_PHRASE = lazy_pattern(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+){0,3}")
_REMARK = lazy_pattern(r"(?i)\b(?:correct|wrong|incorrect|unclear|unknown|above|below|follows|not)\b")
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty "}
    | {"±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup ", "°": r"^\circ ", "²": "^2", "³": "^3"}
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "\n": " "}
)
_UNIT_IN_TEXT = r"\\(?:text|mbox|mathrm)\{(?! ?(?:or|and|[ei]|percent) ?\})(?:[^{}\d]|(?<=\^)\d)+\}(?:\^\d|\^\{-?\d\})?"
_GAP = r"(?:\s|\\[, ;]|~|/|\\cdot){0,4}"
_REPEATING = lazy_pattern(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\overline\{(\d{1,20})\}")
# Each step turns a way of typing mathematics in plain text into LaTeX, or drops a unit.
_STEPS = Substitutions(
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    (r"(?<!\\)(?:\$|\\[][()])|\*\*|`", ""),
    (r"\^(\d{2,}|-\d+)", r"^{\1}"),
    (r"√ ?(\d+(?:\.\d+)?|[a-z])|(?:√|\\?sqrt) ?\(([^()]*)\)", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-zA-Z{])(pi|log|ln|exp|sin|cos|tan|cot)(?![a-zA-Z])", r"\\\1 "),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]\+?(-?\d+)(?![\w.])", r"\1 \\times 10^{\2}"),
    (rf"(?:(?<=[\d}})])|(?<=pi)|(?<=circ))(?:{_GAP}{_UNIT_IN_TEXT}){{1,3}}(?=\s*(?:,|\Z))", ""),
    (rf"\A(-?[\d.,]+) ?{_UNIT}\Z", r"\1"),
    (r"\s+", " "),
)


def given_expression(text: str) -> str | None:
    """Return the expression that the text marks as its answer, or else its last one, or None if it has none."""
    return _as_latex(_marked(text) or _whole(text) or _last(text[-LONGEST_ENCLOSED:]) or "") or None


def expected_expression(text: str) -> str:
    """Return the expression in a task's answer, which is that expression alone or a solution that marks it.

    Raises ValueError for the faults that show without parsing it.
    """
    text = text.strip()
    if text.isdecimal():
        return text
    if SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"{text!r} is a spreadsheet's error; mend that cell")
    found = _marked(text) or _whole(text)
    if not found and len(text.split()) <= 8:
        found = _leading(text)
    if not found or not (latex := _as_latex(found)):
        raise ValueError(f"{text[:60]!r} is not one expression; give the answer alone, or mark it with \\boxed{{}}")
    braces = re.sub(r"\\.", "", latex)
    if braces.count("{") != braces.count("}"):
        raise ValueError(f"{text[:60]!r} has a brace without its partner; mend its LaTeX")
    return latex


def without_letter_unit(latex: str) -> str:
    """Return "2" for "2 m". Only the other side of a comparison shows whether such a letter is a unit or a variable."""
    return _LETTER_UNIT.sub(r"\1", latex)


def _marked(text: str, is_inner: bool = False) -> str | None:
    words = None
    for mark in marks_in(text):
        if mark.kind == "enclosed":
            return (None if is_inner else _marked(mark.text, is_inner=True)) or _enclosed(mark.text)
        found = _leading(mark.text)
        if found and not _PHRASE.fullmatch(found):
            return found
        # "The answer is east" gives an answer, but "the answer is correct" or "Answer: see below" may not.
        if found and not _REMARK.search(found) and not _VALUE.search(text, mark.start):
            words = words or found
    return words


def _enclosed(text: str) -> str:
    """Return what a box or a tag holds, less any sentence around it. One word among symbols is a product, as abc is."""
    is_prose = "$" in text or len(_WORD.findall(_masked(text))) > 1 or re.search(r"[\d}] [^\W\d]+(?:\^\d)?\Z", text)
    return (_whole(text) or _leading(text) or _last(text) or text) if is_prose else text


def _whole(text: str) -> str | None:
    """Return the text if it is only an expression, or only a word or a few, as an answer such as "east" is."""
    text = text.strip().removesuffix(".")
    if len(text) > LONGEST_ENCLOSED or ("\n" in text and not re.search(r"\\begin|\A(?:\$\$|\\\[)", text)):
        return None
    if len(text.split()) <= 2 and _PHRASE.fullmatch(text.strip("*")):
        return text.strip("*")
    return None if _WORD.search(_masked(text)) else text


def _leading(text: str) -> str | None:
    """Return the expression that a line opens with."""
    text, formulas, position = text.lstrip("* "), [], 0
    while formula := _FORMULA.match(text, position):
        formulas.append(formula[formula.lastindex or 0])
        if not (joiner := _JOINER.match(text, formula.end())):
            break
        position = joiner.end()
    if formulas:
        return ", ".join(formulas)
    sentence = first_sentence(text)
    word = _WORD.search(_masked(sentence))
    return _whole(sentence) or (
        _trimmed(sentence[: word.start()]) if word and _VALUE.search(sentence, 0, word.start()) else None
    )


def _last(text: str) -> str | None:
    """Return the last formula, or the last stretch of mathematics between words if that comes later."""
    formula = next(reversed(list(_FORMULA.finditer(text))), None)
    rest = text[formula.end() :] if formula else text
    breaks = re.finditer(rf"{_WORD.pattern}|\n|[.:;?!](?:\s|$)", _masked(rest))
    edges = [0, *(edge for found in breaks for edge in found.span()), len(rest)]
    for start, end in reversed(list(zip(edges[::2], edges[1::2], strict=True))):
        if _VALUE.search(rest, start, end):
            return _trimmed(rest[start:end])
    return formula[formula.lastindex or 0] if formula else None


def _masked(text: str) -> str:
    """Return the text with its LaTeX commands and its products overwritten, so that they are not taken for words."""
    text = _GROUP.sub(lambda group: "\\" * len(group[0]), text)
    return _LETTERS.sub(lambda letters: "\\" * len(letters[0]) if _is_product(letters) else letters[0], text)


def _is_product(found: re.Match[str]) -> bool:
    """Return whether letters are variables: a term of a sum, or not spelt as a word is, like mgh, nRT or abc."""
    letters, before = found[0], found.string[max(0, found.start() - 2) : found.start()]
    is_run = "".join(sorted(letters.lower())) in ascii_lowercase
    return "+" in before or is_run or not re.search("[aeiouyAEIOUY]", letters) or bool(re.search("[a-z][A-Z]", letters))


def _trimmed(text: str) -> str:
    """Return a stretch of mathematics without the punctuation of the sentence around it."""
    text = re.sub(
        r"\A(?:[\s,:*]|- |and |or )+|(?:[\s,;:(*]|\b(?:and|or|a|I)\b){1,9}\Z", "", text[-LONGEST_ENCLOSED:].strip()
    )
    return text.removesuffix(")") if "(" not in text and "[" not in text else text


def _as_fraction(repeating: re.Match[str]) -> str:
    """Return a repeating decimal as a fraction, since math-verify cannot read one."""
    whole, fixed, period = repeating.groups()
    top = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _as_latex(text: str) -> str:
    text = _REPEATING.sub(_as_fraction, text.translate(_SYMBOLS))
    text = _STEPS.apply(text).strip().rstrip(".,")
    # As mathematics, a word would be the product of its letters, and equal to any other with the same letters.
    return rf"\text{{{text}}}" if _PHRASE.fullmatch(text) and _WORD.search(text) else text
