"""Finds the option that a reply to a multiple-choice task chooses."""

import re
from collections import deque
from collections.abc import Iterator

from .lazy_pattern import Substitutions, lazy_pattern
from .marks import (
    LONGEST_ENCLOSED,
    LONGEST_LINE,
    MOST_MARKS,
    UNSPACED,
    Mark,
    Trust,
    first_clause,
    first_sentence,
    marks_in,
    trust_in,
)
from .options import Options

# Each reader returns None where it sees no choice, so that the next is tried, and an empty list where the reply
# answers without choosing, as "A or B" does.
Reading = list[int] | None

_STEPS = Substitutions(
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
    r"|consider\w*|check\w*|look\w*|either|between|none|let|next|might|may|could|options)\b|\?",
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
    r"(?P<second>\bn?or (?:option )?)?(?:\b[Oo]ption )?(?<![\w'])\(?(?P<label>[A-Z])\)?(?: \([^()]*\))?"
    r"(?P<claim> (?:is|must be|seems) (?:the )?(?:correct|right|best|answer)\b)(?! only| if|\?)"
)
_CORRECTS = lazy_pattern(
    r"""(?:^|(?<=[.!?,][ ])|(?<=\bbut[ ])) \**(?: wait | actually | hmm+ | oops | sorry | no(?=,) | correction )\b
    | \b(?: (?:up)?on[ ](?:reflection|second[ ]thought) | I[ ](?:was[ ]wrong|made[ ]an?[ ](?:mistake|error)) )""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_CONCLUDES = lazy_pattern(r"\b(?:so|therefore|thus|hence|is|be|it's|leaves|leaving|with)[,:]? ", re.IGNORECASE)
_SETTLES = lazy_pattern(
    r"\b(?:so|therefore|thus|hence|match\w*|correspond\w*|fits|best|gives|leaves|leaving)\b"
    r"|(?:\b(?:is|are|be|going with)\b|'s |: ).*(?:\b[A-Z]|\))\.?$",
    re.IGNORECASE,
)
_PRESENTS = lazy_pattern(r"\b(?:is|are|be):?\s{1,9}\(([A-Z])\) ?(?:\.|$)(?!\s*\([A-Z]\))", re.MULTILINE)
_SENTENCE_BREAK = lazy_pattern(r"(?<=[\w)]{2}[.!?]) +(?=[A-Z])|\n")
_CUT_OFF = lazy_pattern(r"(?:,|\b(?:the|an?|of|in|to|and|but|that|is|are))\Z")
_YES_OR_NO = lazy_pattern(r"(yes|no|true|false)(?:[,;:!]| -| because)", re.IGNORECASE)
_BEFORE_TEXT = lazy_pattern(r"(?<![\w'])\(?([A-Z])[.):,] ?")
_NAMED = lazy_pattern(rf"(?<![\w)])\(([A-Za-z])\)|\b{_NOUN} ([A-Z]){_ALONE}|(?<![\w(])([A-Z])\)")
_LABELLED_LINE = lazy_pattern(rf"(?:- )?(?:{_NOUN} )?\(?(?:[A-Za-z]|\d\d?)(?:[.):](?: |$)|$| -|\))")


def chosen_options(reply: str, options: Options) -> list[int]:
    """Return the index of the option that the reply chooses, or an empty list if it chooses none, or several.

    There is more than one index only where the reply gives a text that several options share.
    """
    return next((reading for reading in _readings(reply.strip(), options) if reading is not None), [])


def _readings(reply: str, options: Options) -> Iterator[Reading]:
    """Yield what each reader sees. The first that sees something decides.

    1. The whole reply, if it is only a label or an option's text.
    2. Firm marks, such as a box.
    3. What the reply states after it last corrects itself, as with "Wait" or "on reflection".
    4. What it states anywhere.
    5. A first line that is only a label, which an aside such as "If not, the answer would be C" does not overrule.
    6. What it states with a hedge.
    7. Its first and last lines.
    8. Its last sentence, such as "So it must be B".
    9. The one option that it presents, as in "The capital is B. Paris".
    """
    if len(reply) <= LONGEST_ENCLOSED:
        yield _alone(reply, options)
    marks, ending = marks_in(reply), reply[-LONGEST_ENCLOSED:]
    yield from _from_marks(marks, "firm", options)
    for correction in deque(_CORRECTS.finditer(ending), 1):
        corrected = ending[correction.start() :]
        yield from _stated(marks_in(corrected), corrected, "plain", options)
        last = corrected.rpartition("\n")[2]
        if len(_labelled_lines(corrected)) <= 1:
            yield _alone(last, options) or _with_its_text(last, options)
    yield from _stated(marks, ending, "plain", options)
    if (labelled := _labelled_lines(reply)) == [first := reply[:LONGEST_LINE].partition("\n")[0]]:
        yield _alone(first, options) or _with_its_text(first, options)
    yield from _stated(marks, ending, "hedged", options)
    yield from _from_lines(reply, labelled, options)
    yield _concluding(ending.rpartition("\n")[2], options)
    yield _presented(ending, options)


def _from_marks(marks: list[Mark], trust: Trust, options: Options) -> Iterator[Reading]:
    for mark in (mark for mark in marks if mark.trust == trust):
        if mark.kind == "enclosed":
            yield _alone(mark.text, options)
            yield from (_opening(inner.text, options) for inner in marks_in(mark.text))
        yield _opening(mark.text, options)


def _stated(marks: list[Mark], text: str, trust: Trust, options: Options) -> Iterator[Reading]:
    """Read "the answer is B", then "I choose B", then "B is correct". Of each, the last comes first."""
    yield from _from_marks(marks, trust, options)
    for found in reversed(deque(_CHOOSES.finditer(text), MOST_MARKS)):
        if trust_in(found) == trust:
            yield _opening(text[found.end() :], options)
    text = _with_labels_only(text, options)
    for found in reversed(deque(_IS_RIGHT.finditer(text), MOST_MARKS)):
        if trust_in(found) == trust:
            # The letter may end an option's text, as in "Vitamin C is correct".
            subject = _SENTENCE_BREAK.split(text[: found.start("claim")][-LONGEST_LINE:])[-1]
            yield [] if found["second"] else _alone(subject, options) or _alone(found["label"], options)


def _with_labels_only(text: str, options: Options) -> str:
    """Return the plain text with "(B)" for "B. Paris", so that an option's words are not read as the reply's."""
    text, pieces, position = _plain(text), [], 0
    own_texts = [_plain(options.text(index)).removesuffix(".") for index in range(len(options.values))]
    for label in _BEFORE_TEXT.finditer(text) if own_texts else ():
        if label.start() < position or (index := options.find_label(label[1])) is None:
            continue
        end = label.end() + len(own := own_texts[index])
        if own and text[label.end() : end].casefold() == own.casefold() and not text[end : end + 1].isalnum():
            pieces += [text[position : label.start()], f"({label[1]})"]
            position = end + text.startswith(". is ", end)
    return "".join(pieces) + text[position:]


def _plain(text: str) -> str:
    return _STEPS.apply(text.translate(_WIDE_LETTERS)).strip()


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


def _labelled_lines(text: str) -> list[str]:
    lines = text[:LONGEST_ENCLOSED].splitlines()[:100] + text[-LONGEST_ENCLOSED:].splitlines()[-100:]
    return [line for line in dict.fromkeys(lines) if _LABELLED_LINE.match(line.lstrip("*#> ").replace("*", ""))]


def _from_lines(reply: str, labelled: list[str], options: Options) -> Iterator[Reading]:
    """Read a choice that stands on the first or the last line, unless that line is part of a list of the options.

    1. Several lines that are each only a label are no choice.
    2. The last line, then the first, if it is only a label, or a label and its text.
    3. The last line, then the first, if it opens with a label and is no step of a walk through the options.
    4. A first line such as "B, because...".
    5. An option's text as the last line or as the first sentence, or an opening "Yes," or "No,".
    """
    first, last = reply[:LONGEST_LINE].partition("\n")[0], reply[-LONGEST_LINE:].rpartition("\n")[2]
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
    is_cut_off = bool(_CUT_OFF.search(last))
    if last in labelled and not is_cut_off and (not is_list or (listed and listed[-1] in listed[:-1])):
        reading = _opening(last, options)
        may_be_step = last != first and (reading == [0] or len(labelled) > 1) and last[-1].isalnum() and not is_list
        yield None if may_be_step else reading
    # A list opens with the first option, so a reply that opens with another has chosen it.
    reading = _opening(first, options) if first in labelled else None
    if not (reading == [0] and (is_list or is_cut_off)):
        yield reading
    if not is_list:
        label = _LABEL.match(plain := _plain(first))
        if label and re.match(r",| (?:because|since|or|and)\b|/|。", plain[label.end() :]):
            yield _opening(first, options)
        yield options.find_text(last) or options.find_text(first_sentence(first)) or None
        if word := _YES_OR_NO.match(plain):
            yield options.find_text(word[1]) or None


def _with_its_text(text: str, options: Options) -> Reading:
    """Read a text that is only a label and that option's text, such as "B (Paris)"."""
    label = _LABEL.match(plain := _plain(text))
    if not label or (index := options.find_label(label["label"])) is None:
        return None
    rest = plain[label.end() :].lstrip(_SEPARATORS).removesuffix(".")
    return [index] if index in options.find_text(rest) + options.find_text(rest.removesuffix(")")) else None


def _concluding(line: str, options: Options) -> Reading:
    """Read a last sentence such as "So it must be B" or "This matches option B"."""
    line = _with_labels_only(line[-LONGEST_LINE:], options)
    if _alone(line, options):
        return None  # `_from_lines` passed over this line, so it is part of a list.
    sentence = _SENTENCE_BREAK.split(line)[-1]
    clause = re.split(r"[,;] (?=so\b|but\b|therefore\b|hence\b|thus\b|leaving\b|which leaves\b)", sentence)[-1]
    if _LABELLED_LINE.match(clause) or _NEGATION.search(clause):
        return _alone(clause, options)
    named = {options.find_label("".join(groups)) for groups in _NAMED.findall(clause)}
    is_settled = _SETTLES.search(clause) or options.find_text(clause.rpartition(" (")[0])
    if named and (not is_settled or _CUT_OFF.search(clause)):
        return None
    if named and (len(named) > 1 or re.search(r"\bor \(?[A-Z]\b|\b[A-Z]\)? or\b", clause)):
        return []
    if named:
        return [index for index in named if index is not None]
    endings = [] if " or " in clause else [clause[found.end() :] for found in _CONCLUDES.finditer(clause)]
    return next(filter(None, (_alone(it, options) or _with_its_text(it, options) for it in endings[-5:])), None)


def _presented(text: str, options: Options) -> Reading:
    """Read a sentence that ends in "is B. Paris", wherever it stands, if no other option is presented so."""
    text = _with_labels_only(text, options)
    labels = {
        found[1]
        for found in deque(_PRESENTS.finditer(text), MOST_MARKS)
        if trust_in(found) == "plain" and not _NEGATION.search(_SENTENCE_BREAK.split(text[: found.start()])[-1])
    }
    return _alone(labels.pop(), options) if len(labels) == 1 else None
