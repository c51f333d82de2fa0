"""Groups failed rollouts by what went wrong, whatever ids, paths, numbers and task text their messages hold."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec

from .error_lines import END_CHARACTERS, names_trouble, telling_lines
from .escapes import unescaped

MAX_KEPT = 2000
MAX_SHOWN = 20
SUMMARY_CHARACTERS = 300
# Only this much of a task's text is read, so that a huge one takes no longer.
_OWN_CHARACTERS = 20_000
_KEY_WORDS = 60
# A message quotes a text if it has this many of its first words, or this many in a row from anywhere in it.
_OWN_FIRST_WORDS, _OWN_RUN_WORDS = 3, 6

_PHRASES = "|".join(status.phrase for status in HTTPStatus if status >= 400)
_CODE = re.compile(
    r"(?:code|status|signal|errno|exit|exited|answered|http(?:/[\d.]+)?)[\s\\\"':=(]{1,6}(-?\d{1,3}|-32\d{3})(?![\w.]\w|\w)"
    r"|(?:error|details|message|returned|response|responded(?: with)?)[\s\\\"':=(]{1,6}([45]\d\d)(?![\w.]\w|\w)"
    rf"|\b([45]\d\d)\W{{1,2}}(?:{_PHRASES}|Client Error|Server Error|status code|from\b)",
    re.IGNORECASE,
)
# A quoted name says what is missing. Other quoted text is data, such as a reply that could not be parsed.
_QUOTED_NAME = re.compile(
    r"\b(named|name|module|attribute|argument|variable|column|function|needs|seat) ['\"`]([\w.-]+)['\"`]"
    r"|\b(KeyError|No such file or directory|command not found)(?:: |\()['\"`]([\w+-]+)['\"`]"
)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# The quotes hold the message itself in a log's field, and where they are all that follows the name of an error.
_QUOTED_MESSAGE = re.compile(
    rf"""(\b(?:msg|message|err|error|reason|cause)=)({_QUOTED})
    | ((?:\w(?:Error|Exception)|(?<![A-Za-z]\ )\b(?i:error|exception|fatal|panic))\]?(?::?\ |\())({_QUOTED})(?=\)?$)
    """,
    re.VERBOSE,
)
_BODY_START = re.compile(r"""(?:\[\s?)?\{\s?["']""")
_BODY_MESSAGE = re.compile(rf"""["'](?:message|details?|raw)["']:\s?({_QUOTED})""")
_VARYING = re.compile(
    r"""
    (?:\b|_|(?<=[a-z]))(?:I[dD]|(?<![a-z])id)\b[\s\\"':=]+[\w+/=.-]+     # what is labelled as an id
    | \b(?:req|request|trace|msg|resp|chatcmpl|gen|call|toolu|org|sess)[_-](?![iI][dD]\b|error|too_|timeout)[\w-]+
    | \b\w+://[^\s"']+ | (?<![\w.-])[\w.~-]*/[^\s"':]+                  # URLs and paths
    | (?<![\w.-])[\w.-]+(?::\d+|\.(?:com|net|org|io|ai|dev|internal|local)\b) | \blocalhost\b
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[AP]M)\b
    | (?<=\d)\ (?:[mn]?s|sec|second|min|minute|h|hour|byte|[kKMGT]?i?B)s?\b
    | (?<=^worker\ )\S+
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"\w+(?:[.-]\w+)*")
_GENERATED = re.compile(r"\d|^[a-fA-F-]{8,}$|(?:[a-z][A-Z]{2}.*){2}")
_EXCEPTION = re.compile(r"(?:Error|Exception)$")


@dataclass(frozen=True, slots=True)
class Cause:
    """What went wrong. Two causes are equal if their failures have the same thing wrong."""

    type: str
    id: str
    """A short name for URLs, which is the same in every run."""
    summary: str = field(compare=False)
    """The failure's message in one line. Equal causes may differ in its details."""


def cause_of(type: str, message: str, own_texts: Iterable[str] = ()) -> Cause:
    """Return the cause of an error. `own_texts`, such as the task's prompt, do not count where the message has them."""
    lines = telling_lines(message)
    own = [words for text in own_texts if (words := _words(text[:_OWN_CHARACTERS]))]
    codes = [code for line in lines for match in _CODE.findall(line) for code in match if code]
    words = [_without_own(_words(_without_quoted(line)), own)[:_KEY_WORDS] for line in lines]
    digest = hashlib.sha256(ascii([type, codes, [word for line in words for word in line]]).encode()).hexdigest()
    summary = ": ".join(map(_summary_of, lines))
    return Cause(type, digest[:12], summary[: SUMMARY_CHARACTERS - 1] + "…" * (len(summary) >= SUMMARY_CHARACTERS))


def _summary_of(line: str) -> str:
    """Return the line with the message of a JSON body, such as a provider's, in the place of that body."""
    if body := _BODY_START.search(line):
        messages = dict.fromkeys(unescaped(quoted[1:-1]) for quoted in _BODY_MESSAGE.findall(line, body.start()))
        # "Internal error" is JSON-RPC's name for any failure, so the rest of that body says more.
        if any(message not in ("", "Internal error") for message in messages):
            line = line[: body.start()] + ": ".join(messages)
    return " ".join(line.removesuffix("; its stderr ends:").rstrip(":").split())


def _without_quoted(line: str) -> str:
    line = _QUOTED_NAME.sub(r"\1\3 \2\4", line)
    line = _QUOTED_MESSAGE.sub(lambda it: f"{it[1] or it[3]} {unescaped((it[2] or it[4])[1:-1])}", line)
    for quote in "\"'`":
        # In JSON and in a printed dict, the quotes hold the message itself.
        if not re.search(rf"\{{\s?\\*{quote}", line):
            line = re.sub(rf"(?<!\w){quote}(?:[^{quote}]|(?<=\w){quote}(?=\w))*(?:{quote}|$)", " ", line)
    return line


def _words(text: str) -> list[str]:
    """Return the words that are not ids, paths, addresses, times or numbers. A plural counts as its singular."""
    words = _WORD.findall(_VARYING.sub(" ", re.sub(r"(\S{200})\S+", r"\1", text)))
    return [word.lower().removesuffix("s") for word in words if _EXCEPTION.search(word) or not _GENERATED.search(word)]


def _without_own(words: list[str], own: list[list[str]]) -> list[str]:
    dropped: set[int] = set()
    for text in own:
        joined = f" {' '.join(text)} "
        for start in range(len(words)):
            end = start
            while end < len(words) and end - start < len(text) and text[end - start] == words[end]:
                end += 1
            if end - start >= min(_OWN_FIRST_WORDS, len(text)):
                # A message that quotes only the start of a text may cut it in the middle of a word.
                is_cut = end < len(words) and end - start < len(text) and text[end - start].startswith(words[end])
                dropped.update(range(start, end + is_cut))
            elif len(run := words[start : start + _OWN_RUN_WORDS]) == _OWN_RUN_WORDS and f" {' '.join(run)} " in joined:
                dropped.update(range(start, start + _OWN_RUN_WORDS))
    kept = [word for index, word in enumerate(words) if index not in dropped]
    # A task may itself name the error that its agent then meets.
    return words if not kept and names_trouble(" ".join(words)) else kept


class _Error(msgspec.Struct):
    type: str
    message: str
    stage: str | None = None


class _Turn(msgspec.Struct):
    prompt: str
    reply: str = ""


class _Task(msgspec.Struct):
    key: str
    data: dict[str, Any] = {}


class _Failed(msgspec.Struct):
    task: _Task
    errors: list[_Error]
    turns: list[_Turn] = []


def cause_of_rollout(lines: bytes) -> Cause:
    """Return the cause of the last error of a stored rollout, which must have one."""
    trace = msgspec.json.decode(lines.partition(b"\n")[0], type=_Failed)
    error, prompt = trace.errors[-1], trace.task.data.get("prompt")
    own = [trace.task.key, prompt if isinstance(prompt, str) else ""]
    for turn in trace.turns[-1:]:
        # An agent that fails may give its error as its reply, so only a reward's error is cleared of the reply.
        own += [turn.prompt, turn.reply if error.stage == "scoring" else ""]
    return cause_of(error.type, error.message, dict.fromkeys(own))


@dataclass(slots=True)
class CauseCount:
    cause: Cause
    count: int
    rollout: str
    """The first rollout that failed in this way."""
    example: str
    """That rollout's message."""

    def figures(self) -> dict[str, Any]:
        """Return an entry of the report's `errors_by_cause`."""
        named = {"type": self.cause.type, "count": self.count, "rollout": self.rollout, "example": self.example}
        return named | {"cause": self.cause.id, "summary": self.cause.summary}


OTHER_ID = "other"


class ErrorCauses:
    """Counts failed rollouts by cause, in bounded memory. Cancelled rollouts have not failed, so do not add them."""

    def __init__(self) -> None:
        self._counts: dict[Cause, CauseCount] = {}
        self._unkept: CauseCount | None = None

    def add(self, cause: Cause, rollout: str, message: str) -> None:
        if cause in self._counts or len(self._counts) < MAX_KEPT:
            entry = self._counts.setdefault(cause, CauseCount(cause, 0, rollout, message[:END_CHARACTERS]))
        else:
            entry = self._unkept = self._unkept or CauseCount(cause, 0, rollout, message[:END_CHARACTERS])
        entry.count += 1

    def commonest(self) -> list[CauseCount]:
        """Return at most MAX_SHOWN causes, the commonest first, and then one entry, OTHER_ID, for all the rest."""
        ordered = sorted(self._counts.values(), key=lambda entry: -entry.count)
        shown, rest = ordered[:MAX_SHOWN], ordered[MAX_SHOWN:] + ([self._unkept] if self._unkept else [])
        if len(rest) <= 1:
            return shown + rest
        types = {entry.cause.type for entry in rest}
        summary = f"{'at least ' * bool(self._unkept)}{len(rest):,} rarer causes, such as: {rest[0].cause.summary}"
        other = Cause(types.pop() if len(types) == 1 and not self._unkept else "Other", OTHER_ID, summary)
        return [*shown, CauseCount(other, sum(entry.count for entry in rest), rest[0].rollout, rest[0].example)]
