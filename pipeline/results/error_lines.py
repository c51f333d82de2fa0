"""Picks the lines of an error's message that say what went wrong. The message may end in a program's log."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Only this much of a message and of a line is read, so that a huge one takes no longer.
END_CHARACTERS, _LINE_CHARACTERS = 8000, 1000

_SPECIFIC = (
    r"refused|denied|killed|fault\b|out of memory|no space|no such|not found|timed out|cannot|can't|could not|unable"
    r"|invalid|exceeded|expired|\w(?:error|exception)\b"
)
_is_specific = re.compile(_SPECIFIC, re.IGNORECASE).search
names_trouble = re.compile(rf"error|exception|fatal|panic|fail|abort|\berr\b|{_SPECIFIC}", re.IGNORECASE).search

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_GROUP_MARGIN = re.compile(r"^ +[|+] ")  # Python draws it beside the members of an ExceptionGroup.
_STACK_OR_FOOTER = re.compile(
    r"""\s+(?:at\ |File\ "|from\ \S+:\d|\S+:\d+(?:\ \+0x\w+)?$|\.\.\.\ |\d+:\ +(?:0x|\S+$)|raise\ |throw\ )
    | [\W\d]*$ | Node\.js\ v | note:\  | goroutine\ \d | exit\ status\ \d | \s*For\ (?:more|further)\ information
    | .*A\ complete\ log\ of\ this\ run | (?![\w.]*(?:Error|Exception)\((?!0x))[\w./*()]+\(.*\)$
    """,
    re.VERBOSE,
)
# A level such as INFO counts unless it stands within a sentence.
_ROUTINE_LEVEL = re.compile(
    r"(?<![a-z] )\b(?:TRACE|DEBUG|INFO|WARN|WARNING)\b|\b(?:TRACE|DEBUG|INFO|WARN|WARNING)\b(?! [a-z])|Warning\b"
    r"|(?:^\W*|\blevel\W{1,4})(?:warn|warning|info|debug)\b"
)
_PATH_OR_LOGGER = re.compile(r"/\S+|\b[a-z_]+\.[a-z_.]+\b")
_CAUSED_BY = re.compile(r"\s*(?:Caused by|\[cause\]):", re.IGNORECASE)
_VAGUE_WORD = re.compile(
    r"an?|the|agent|run|command|process|program|task|job|session|has|fail(?:ed|ure)?|err(?:ors?)?|fatal|unexpected"
    r"|occurred|abort(?:ed|ing)?|exit(?:ed|ing)?|with|code|status|please|see|check|logs?|output|above|for|more|details"
)


class _Line(NamedTuple):
    text: str
    is_trouble: bool

    @property
    def is_indented(self) -> bool:
        return self.text[0].isspace()


def telling_lines(message: str) -> list[str]:
    """Return the message's first line, and what says what went wrong in the log after it, if anything does."""
    start = message[:END_CHARACTERS].strip()
    first = start.partition("\n")[0].rstrip()
    if first.endswith(("{", "[", ">")):  # A provider's JSON or HTML goes on over several lines.
        return [" ".join(start.split())[:_LINE_CHARACTERS]]
    log = _COLOUR.sub("", message.lstrip()[len(first) :][-END_CHARACTERS:])
    said = [line for line in _without_stacks(log) if not _is_routine(line.text)]
    # A last line such as "Agent failed, see log" only points to what came before it.
    while len(said) > 1 and _is_vague(said[-1].text) and not said[-2].text.endswith(":"):
        said.pop()
    # A program that chose to exit has probably said why. What one that was killed said last is a matter of chance.
    chose_to_exit = "exited with code" in first or first.endswith("failed:")
    places = [at for at, line in enumerate(said) if line.is_trouble] or range(len(said) * chose_to_exit)
    return [first[:_LINE_CHARACTERS], *(said[at].text for at in (_with_reason(said, places[-1]) if places else ()))]


def _without_stacks(log: str) -> Iterator[_Line]:
    """Leave out stack frames, the fields of Node's errors, and the errors that Python ignored as it shut down."""
    in_traceback = in_fields = is_ignored = False
    for line in log.splitlines():
        if not (line := _GROUP_MARGIN.sub("", line[:_LINE_CHARACTERS]).rstrip()):
            continue
        is_indented = line[0].isspace()
        in_fields &= is_indented
        if line.startswith("Exception ignored "):
            is_ignored = True
        elif line.endswith("Traceback (most recent call last):"):
            in_traceback = True
        elif in_traceback and not is_indented:
            yield from [] if is_ignored else [_Line(line, True)]
            in_traceback = is_ignored = False
        elif _STACK_OR_FOOTER.match(line):
            in_fields |= is_indented and line.endswith("{")
        elif not in_traceback and (not in_fields or _CAUSED_BY.match(line)):
            yield from [] if is_ignored else [_Line(line, bool(names_trouble(line) or _CAUSED_BY.match(line)))]
            is_ignored = False


def _is_routine(line: str) -> bool:
    level = _ROUTINE_LEVEL.search(line[:200])
    return bool(level) and not names_trouble(_PATH_OR_LOGGER.sub("", line[: level.start()]))


def _is_vague(line: str) -> bool:
    words = re.findall(r"[^\W\d]+", _PATH_OR_LOGGER.sub("", line).lower())
    return all(map(_VAGUE_WORD.fullmatch, words))


def _with_reason(said: list[_Line], at: int) -> list[int]:
    """Return the place of a line that names trouble, with those of the lines that complete it."""
    head = at
    while head and (said[head].is_indented or _CAUSED_BY.match(said[head].text)):
        head -= 1
    if any(_CAUSED_BY.fullmatch(line.text) for line in said[head : at + 1]):
        # Rust lists the causes below that line, and the first to happen is the last.
        while at + 1 < len(said) and said[at + 1].is_indented:
            at += 1
    elif said[at].text.endswith(":") and at + 1 < len(said):  # As a Rust panic does, it gives its reason on the next.
        return [at, at + 1]
    if head < at:
        return [head, at] if said[head].is_trouble else [at]
    # A line that says only that something failed is explained by a more exact one just before it.
    return [at - 1, at] if at and _is_specific(said[at - 1].text) and not _is_specific(said[at].text) else [at]
