"""Finds the option that a reply to a multiple-choice task chooses."""

import re
from collections import deque
from collections.abc import Iterator

from .lazy_pattern import lazy_pattern
from .marks import LONGEST_ENCLOSED, LONGEST_LINE, MOST_MARKS, UNSPACED, first_clause, first_sentence, marks_in
from .options import Options

# Each reader returns None where it sees no choice, so that the next is tried, and an empty list where the reply
# answers without choosing, as "A or B" does.
Reading = list[int] | None

_STEPS = [
    (lazy_pattern(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it|sf)|boxed) ?\{([^{}]*)\}", r"\1"),
        (r"\\[][() ,;]|\\q?quad", " "),
        (r"</?(?:b|strong|em)>", "**"),
        (r"(\*\*|__|[*`\"'$]|\b_)([A-Z])\1", r"(\2)"),
        (r"[*`$\"“”]|__|^[ #>✅✔👉→]+", ""),
        (r"[\uff08\u3010\[{]", "("),
        (r"[\uff09\u3011\]}]", ")"),
        (r"  +", " "),
        (r"\({1,3} ?(\w{1,2}) ?\){1,3}", r"(\1)"),
    )
]
_SEPARATORS = " .:,(-"
_WIDE_LETTERS = {0xFF21 + index: 0x41 + index for index in range(26)}
_NOUN = r"(?i:option|choice|letter|answer|选项)"
_ALONE = rf"(?![^\W{UNSPACED}]|['\u2019+#^]|-\w|\.[a-z\d]|[ ]?=)"
_LABEL = lazy_pattern(
    rf"(?i:either |both )?(?P<noun>(?:the )?{_NOUN}s? ?)?(?P<open>\()?(?P<label>[A-Za-z]|\d\d?){_ALONE}\)?"
)
# After these words, "A" is not the article and "I" is not the pronoun.
_LINKING_WORD = lazy_pattern(r" (?:because|since|as|is|and|or|which|but|given|due|for|with|here|in|seems|although)\b")
_ANOTHER = lazy_pattern(
    rf"""(?: [ ]?\([^()]{{3,}}\) )? [ ,()]*
    (?: (?P<word>or\b|\.[ ]Or\b|或者?) | and/or | and\b | [,/&、和] | (?<=[ ])(?=\(?[A-Z]\)?(?:[ ]|$)) )
    [ ]* (?: (?:maybe|possibly|perhaps|also)[ ] )? (?:{_NOUN}[ ])? \(? (?P<label>[A-Za-z]|\d\d?) {_ALONE} \)?
    (?P<goes_on> [ ](?!or\b|and\b|are[ ](?!wrong|incorrect|not))[a-z] )?""",
    re.VERBOSE,
)
_REJECTED = lazy_pattern(
    r"[.:]? (?:is|are|would be|seems) (?:wrong|incorrect|false|not)\b|[.:]? (?:isn't|cannot|can't)"
)
_NEGATION = lazy_pattern(
    r"n't\b|\b(?:not|cannot|neither|nor|never|wrong|incorrect|false|eliminat\w+|rules? out|ruled out|if|whether|unsure"
    r"|consider\w*|check\w*|look\w*|either|between)\b|\?",
    re.IGNORECASE,
)
_CHOOSES = lazy_pattern(
    r"""\b(?:
        (?:correct|right|best|final|my)[ ](?:option|choice|letter|one|statement|response) (?:[ ]is|[ ]would[ ]be|:)
      | the[ ](?:option|choice)[ ]is | (?<![\w ]{2})(?:correct|(?:selected[ ])?(?:option|choice)):
      | I[ ](?:think|believe)[ ]it(?:'s|[ ]is)
      | (?:I|we)(?:'d|'ll|[ ]would|[ ]will)?[ ](?:choose|pick|select|go[ ]with|say)
    ) [*: \n]*+ | (?:故选|选择?)[:\uff1a]?""",
    re.VERBOSE | re.IGNORECASE,
)
_IS_RIGHT = lazy_pattern(
    r"(?:(?P<hedge>\b(?:or|nor|and|if|whether) )(?:option )?)?(?<![\w'])\(?(?P<label>[A-Z])\)?(?: \([^()]*\))?"
    r" (?:is|must be|seems) (?:the )?(?:correct|right|best|answer)\b(?! only| if|\?)"
)
_CONCLUDES = lazy_pattern(r"\b(?:so|therefore|thus|hence|is|be|it's|leaves|leaving|with)[,:]? ", re.IGNORECASE)
_NAMED = lazy_pattern(rf"(?<![\w)])\(([A-Za-z])\)|\b{_NOUN} ([A-Z]){_ALONE}|(?<![\w(])([A-Z])\)")
_LABELLED_LINE = lazy_pattern(rf"(?:- )?(?:{_NOUN} )?\(?(?:[A-Za-z]|\d\d?)(?:[.):](?: |$)|$| -|\))")


def chosen_options(reply: str, options: Options) -> list[int]:
    """Return the index of the option that the reply chooses, or an empty list if it chooses none, or several.

    There is more than one index only where the reply gives a text that several options share.
    """
    return next((reading for reading in _readings(reply.strip(), options) if reading is not None), [])


def _readings(reply: str, options: Options) -> Iterator[Reading]:
    if len(reply) <= LONGEST_ENCLOSED:
        yield _alone(reply, options)
    for mark in marks_in(reply):
        if mark.kind == "enclosed":
            yield _alone(mark.text, options)
            yield from (_opening(inner.text, options) for inner in marks_in(mark.text))
            yield _opening(mark.text, options)
        else:
            yield _opening(mark.text, options)
    ending = reply[-LONGEST_ENCLOSED:]
    for found in reversed(deque(_CHOOSES.finditer(ending), MOST_MARKS)):
        yield _opening(ending[found.end() :], options)
    for found in reversed(deque(_IS_RIGHT.finditer(_plain(ending)), MOST_MARKS)):
        if (index := options.find_label(found["label"])) is not None:
            yield [] if (found["hedge"] or "").startswith(("or", "nor")) else None
            yield None if (found["hedge"] or "").startswith(("if", "whether")) else [index]
    yield from _from_lines(reply, options)
    yield _concluding(ending.rpartition("\n")[2], options)


def _plain(text: str) -> str:
    text = text.translate(_WIDE_LETTERS)
    for pattern, replacement in _STEPS:
        text = pattern.sub(replacement, text)
    return text.strip()


def _alone(text: str, options: Options) -> Reading:
    """Read a text that is only a label or only an option's text. What could be either is a label."""
    label = _LABEL.fullmatch(_plain(text).removeprefix("- ").rstrip(".:!。"))
    if label and (index := options.find_label(label["label"])) is not None:
        return [index]
    return options.find_text(text) or options.find_text(_plain(text)) or None


def _opening(text: str, options: Options) -> Reading:
    """Read the label or the option's text that a line opens with."""
    text = text[:LONGEST_LINE].partition("\n")[0]
    if found := _alone(text, options):
        return found
    plain = _plain(text)
    if not (label := _LABEL.match(plain)):
        return _opening_text(text, options)
    name, rest = label["label"], plain[label.end() :]
    index = options.find_label(name)
    own_text = _plain(options.text(index)).removesuffix(".").lstrip(_SEPARATORS) if index is not None else ""
    # The option's own text may hold anything, such as "A or C", so it is skipped.
    skipped = rest.lstrip(_SEPARATORS)
    if has_text := bool(own_text) and skipped.casefold().startswith(own_text.casefold()):
        has_text = not skipped[len(own_text) :][:1].isalnum()
        rest = skipped[len(own_text) :] if has_text else rest
    if not has_text and (found := _opening_text(text, options)):
        return found
    is_set_off = label["noun"] or label[0].endswith(")") or has_text or not re.match(r" [\w\\]", rest)
    if not is_set_off and (name in "AI" or not name.isupper()) and not _LINKING_WORD.match(rest):
        return None
    if _REJECTED.match(rest):
        return None
    if index is None:
        return [] if name.isupper() else None
    return [] if _names_another(rest, index, options) else [index]


def _opening_text(text: str, options: Options) -> Reading:
    parts = (first_sentence(text), first_clause(text))
    return next(filter(None, (options.find_text(it) for it in parts if len(it.strip("*$ ")) > 1 or it.isdigit())), None)


def _names_another(rest: str, index: int, options: Options) -> bool:
    """Return whether the text after a label adds a second one, as in "A or B", but not in "A, and B is wrong"."""
    other = _ANOTHER.match(rest)
    if not other or options.find_label(other["label"]) in (None, index):
        return False
    return not other["goes_on"] or bool(other["word"] and other["label"].isupper())


def _from_lines(reply: str, options: Options) -> Iterator[Reading]:
    """Read a choice that stands on the first or the last line, unless that line is part of a list of the options."""
    first, last = reply[:LONGEST_LINE].partition("\n")[0], reply[-LONGEST_LINE:].rpartition("\n")[2]
    lines = reply[:LONGEST_ENCLOSED].splitlines()[:100] + reply[-LONGEST_ENCLOSED:].splitlines()[-100:]
    labelled = [line for line in dict.fromkeys(lines) if _LABELLED_LINE.match(line.lstrip("*#> ").replace("*", ""))]
    listed = [reading for line in labelled if (reading := _opening(line.lstrip("- "), options))]
    is_list = len({reading[0] for reading in listed}) > 1
    bare = {tuple(reading) for line in labelled if (reading := _alone(line, options))}
    if len(bare) > 1:
        yield []
    for line in (last, first):
        if line in labelled:
            yield _alone(line, options)
    if not is_list:
        yield _with_its_text(last, options) or _with_its_text(first, options)
    if last in labelled and (not is_list or (listed and listed[-1] in listed[:-1])):
        yield _opening(last, options)
    # A list opens with the first option, so a reply that opens with another has chosen it.
    if first in labelled and (reading := _opening(first, options)) is not None and not (is_list and reading == [0]):
        yield reading
    if not is_list:
        label = _LABEL.match(plain := _plain(first))
        if label and re.match(r",| (?:because|since|or|and)\b|/|。", plain[label.end() :]):
            yield _opening(first, options)
        yield options.find_text(last) or options.find_text(first_sentence(first)) or None


def _with_its_text(text: str, options: Options) -> Reading:
    """Read a text that is only a label and that option's text, such as "B (Paris)"."""
    label = _LABEL.match(plain := _plain(text))
    if not label or (index := options.find_label(label["label"])) is None:
        return None
    rest = plain[label.end() :].lstrip(_SEPARATORS).removesuffix(".")
    return [index] if index in options.find_text(rest) + options.find_text(rest.removesuffix(")")) else None


def _concluding(line: str, options: Options) -> Reading:
    """Read a last sentence such as "So it must be B" or "This matches option B"."""
    sentence = re.split(r"(?<=[\w)]{2}[.!?]) +(?=[A-Z])", _plain(line[-LONGEST_LINE:]))[-1]
    clause = re.split(r"[,;] (?=so\b|but\b|therefore\b|hence\b|thus\b|leaving\b|which leaves\b)", sentence)[-1]
    if _LABELLED_LINE.match(clause) or _NEGATION.search(clause):
        return _alone(clause, options)
    named = {options.find_label("".join(groups)) for groups in _NAMED.findall(clause)}
    if named and (len(named) > 1 or re.search(r"\bor \(?[A-Z]\b|\b[A-Z]\)? or\b", clause)):
        return []
    if named:
        return [index for index in named if index is not None]
    endings = [] if " or " in clause else [clause[found.end() :] for found in _CONCLUDES.finditer(clause)]
    return next(filter(None, (_alone(it, options) or _with_its_text(it, options) for it in endings[-5:])), None)
