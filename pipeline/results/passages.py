"""Lists the texts of a stored trace as a person reads them, each with its place. Search and scans both read these.

It decodes only the fields that hold text, and returns plain tuples, since a search may do this for 100,000 traces.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ...configs.errors import UsageError
from ...schemas.encoding import decode
from .escapes import unescaped
from .lines import Outline

Place = int | str
"""The index of a node, or the name of a part of the rollout's page, such as "verify"."""
Passage = tuple[Place, str, str]
"""A place, what the text is, and the text. The text is empty if the label says it all."""

LABEL_CHARACTERS = 120
PICTURE = re.compile(r"(?<![A-Za-z0-9+/])(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{30,}=*")
"""A PNG, JPEG, GIF or WebP file in base64."""
ARGUMENT_NAME = "argument's name"
AS_JSON = "tool result, as JSON"
"""The label of a result with its escapes. The passage before it has the same text without them."""

_TITLE = "tool call's title"
_REPEATING = (
    _TITLE,
    "extracted_answers",
    "task prompt",
    "task followups",
    "task system_prompt",
    "task earlier_messages",
)
_PLACES = {"verify": "verify", "steps": "verify", "stderr": "stderr", "acp_meta": "metadata"}
_FILE_NAME = re.compile(r"[./ ]")
_ENCODED_KEYS, _MEDIA = {"base64", "blob", "data"}, ("image", "audio", "base64")
_is_base64 = re.compile(r"[A-Za-z0-9+/]+=*").fullmatch
_starts_as_json = re.compile(r'\s*[\[{][\s\[{]*"').match


class _ToolCall(msgspec.Struct, gc=False):
    name: str
    arguments: str


class _Message(msgspec.Struct, gc=False):
    role: str
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Node(msgspec.Struct, gc=False):
    message: _Message
    parent: int | None = None


class _Turn(msgspec.Struct, gc=False):
    prompt: str = ""
    reply: str = ""


class _Error(msgspec.Struct, gc=False):
    type: str
    message: str
    traceback: str | None = None


class _Call(msgspec.Struct, gc=False):
    error: _Error | None = None


class _Agent(msgspec.Struct, gc=False):
    name: str = "agent"


class Transcript(Outline, kw_only=True):
    """The texts of one seat."""

    agent: _Agent
    nodes: list[_Node] = []
    turns: list[_Turn] = []
    calls: list[_Call] = []
    errors: list[_Error] = []
    info: msgspec.Raw = msgspec.Raw(b"{}")


_decode_transcript = msgspec.json.Decoder(Transcript).decode


def seats_of(primary: Transcript, lines: bytes) -> list[Transcript]:
    """Return every seat of a result that `read_traces` gave."""
    if primary.rollout.seats == 1:
        return [primary]
    return [primary, *map(_decode_transcript, lines.strip().split(b"\n")[1:])]


def anchor_of(seat: str, place: Place) -> str:
    """Return the id of the place's element on the rollout's page."""
    return f"{seat}-{place}"


def may_repeat(passage: Passage) -> bool:
    """Return whether the trace usually has this text in a node too."""
    place, label, _ = passage
    return place == "turns" or label.startswith(_REPEATING)


def passages_of(seat: Transcript, is_wanted: Callable[[str], bool] | None = None) -> list[Passage]:
    """Return the nodes' texts in order, and then the others.

    `is_wanted` is given the JSON of each call's arguments, of `info` and of the task. What it rejects is not parsed.
    """
    found: list[Passage] = []
    for index, node in enumerate(seat.nodes):
        message = node.message
        if message.reasoning_content:
            found.append((index, "reasoning", message.reasoning_content))
        label, content = "tool result" if message.role == "tool" else message.role, message.content
        if type(content) is list:
            for part in content:
                found += _texts(index, label, part["text"]) if _is_text(part) else [(index, "a picture", "")]
        elif type(content) is str and content:
            # Few texts can be JSON, and this test is quicker than the call.
            if content[0] in "{[ \n":
                found += _texts(index, label, content)
            else:
                found.append((index, label, content))
        elif not message.tool_calls:
            found.append((index, label, ""))
        for call in message.tool_calls or ():
            found.append((index, "tool call", call.name))
            if is_wanted is None or is_wanted(call.arguments):
                try:
                    _add_arguments(found, index, f"{call.name} argument", decode(call.arguments))
                except (ValueError, RecursionError):
                    found.append((index, f"{call.name} argument", unescaped(call.arguments)))
    for turn in seat.turns:
        found += ("turns", "prompt", turn.prompt), ("turns", "reply", turn.reply)
    try:
        if is_wanted is None or is_wanted(str(seat.info, "utf-8", "replace")):
            _add_info(found, decode(seat.info), len(seat.nodes))
        if is_wanted is None or is_wanted(str(seat.task.data, "utf-8", "replace")):
            _add_values(found, "task", "task", decode(seat.task.data), with_names=True)
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise UsageError(f"rollout {seat.rollout.id} is not a trace ({error}); fix its line, or delete it") from None
    for error in [call.error for call in seat.calls if call.error]:
        found += _error_texts("calls", "failed model call", error)
    for error in seat.errors:
        found += _error_texts("errors", "error", error)
    return found


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def _texts(index: int, label: str, text: str) -> list[Passage]:
    if label == "tool result" and _starts_as_json(text) and "\\" in text:
        return [(index, label, unescaped(text)), (index, AS_JSON, text)]
    return [(index, label, text)]


def _error_texts(place: str, label: str, error: _Error) -> Iterator[Passage]:
    yield place, label, f"{error.type}: {error.message}"
    if error.traceback:
        yield place, "traceback", error.traceback


def _add_info(found: list[Passage], info: dict[str, Any], nodes: int) -> None:
    for key, value in info.items():
        if key == "tool_calls":
            for report in value:
                _add_report(found, report, nodes)
        elif key == "judges":
            # A judge's request only quotes the transcript.
            found += [("judges", f"judge of {name}", str(it["answer"])) for name, it in value.items() if "answer" in it]
        else:
            place = _PLACES.get(key) or f"info-{key}"
            _add_values(found, place, key, value, with_names=key in ("artifacts", "verify", "steps"))


def _add_report(found: list[Passage], report: dict[str, Any], nodes: int) -> None:
    place = node if isinstance(node := report.get("node"), int) and 0 <= node < nodes else "tools"
    if title := report.get("title"):
        found.append((place, _TITLE, str(title)))
    if (status := report.get("status")) not in (None, "completed"):
        found.append((place, f"the tool call's status is {status}", ""))
    if "arguments" in report:
        _add_arguments(found, "tools", "argument", report["arguments"])
    if "output" in report:
        _add_values(found, place, "reported result", report["output"], with_names=True)
    for diff in report.get("diffs") or ():
        found += [(place, f"diff's {key}", str(diff[key])) for key in ("path", "old_text", "new_text") if key in diff]


def _add_arguments(found: list[Passage], place: Place, label: str, value: Any) -> None:
    """Add every key and value. The model chose them all, so none is taken for encoded data."""
    if type(value) is dict:
        for key, item in value.items():
            found.append((place, ARGUMENT_NAME, key))
            if type(item) is str:
                found.append((place, f"{label} {key}", item))
            else:
                _add_arguments(found, place, f"{label} {key}"[:LABEL_CHARACTERS], item)
    elif type(value) is list:
        for item in value:
            _add_arguments(found, place, label, item)
    else:
        _add_values(found, place, label, value, with_names=False)


def _is_binary(holder: dict[str, Any], text: str) -> bool:
    """Return whether the text is the data of a picture or a sound, or that of a stored file that is not text."""
    is_media = holder.get("type") in _MEDIA or str(holder.get("mimeType")).startswith(_MEDIA)
    return (is_media or holder.keys() == {"size", "base64"}) and bool(_is_base64(text))


def _add_values(found: list[Passage], place: Place, label: str, value: Any, with_names: bool) -> None:
    """Add the strings and numbers of a JSON value. Its keys go into the labels.

    With `with_names`, a key that looks like a file's name is a text too, since files are often listed by their paths.
    """
    if type(value) is dict:
        for key, item in value.items():
            if not key.isidentifier() and with_names and _FILE_NAME.search(key):
                found.append((place, label, key))
            if type(item) is not str:
                _add_values(found, place, f"{label} {key}"[:LABEL_CHARACTERS], item, with_names)
            elif key in _ENCODED_KEYS and _is_binary(value, item):
                found.append((place, f"{label} {key}", ""))
            else:
                found.append((place, f"{label} {key}", item))
    elif type(value) is list:
        for item in value:
            _add_values(found, place, label, item, with_names)
    elif type(value) is bool:
        found.append((place, f"{label} is {str(value).lower()}", ""))
    elif value is not None:
        found.append((place, label, str(value)))
