"""Lists a rollout's steps in the form in which they are compared with another rollout's."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...schemas.encoding import encode
from ...schemas.messages import Message
from ...schemas.trace import WireTrace
from .. import trace_view
from ..conversation import Step
from ..formatting import number
from ..tool_uses import ToolUse
from .masking import Mask, searched_length

_WORDS = re.compile(r"\w+")


@dataclass(eq=False)
class Item:
    """What is aligned: the start of a turn, a message, a tool call with its result, a run of the tests or the end."""

    kind: str
    label: str
    anchor: str
    fields: dict[str, str]
    node: int | None = None
    masked: dict[str, str] = field(default_factory=dict)
    """The fields without the ids, paths and times that differ between any two rollouts."""

    @cached_property
    def key(self) -> tuple[str, ...]:
        return self.kind, self.label, *(text for pair in self.masked.items() for text in pair)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word for text in self.masked.values() for word in _WORDS.findall(text[:200]))

    @property
    def gist(self) -> str:
        return trace_view.excerpt(next(iter(self.fields.values()), ""))


def items_of(*traces: WireTrace) -> list[list[Item]]:
    """Return each trace's items. They are masked together, so that equal texts stay equal."""
    sides = [(source, list(source)) for source in map(_Items, traces)]
    length = searched_length(len(text) for _, items in sides for item in items for text in item.fields.values())
    for source, items in sides:
        source.mask(items, length)
    return [items for _, items in sides]


class _Items:
    def __init__(self, trace: WireTrace) -> None:
        self._trace, self._conversation = trace, trace_view.conversation(trace)

    def __iter__(self) -> Iterator[Item]:
        trace = self._trace
        for section in self._conversation.sections:
            if section.turn:
                yield self._item("turn", f"Turn {section.turn}", f"turn-{section.turn}", {})
            for step in section.steps:
                yield from self._of_step(step)
        for step in trace_view.verified_steps(trace.info):
            verify = step["verify"]
            ending = "timed out" if verify["timed_out"] else f"exit code {verify['exit_code']}"
            fields = {"ending": ending, "output": verify["stdout"] + verify["stderr"]}
            yield self._item("verify", f"verify {step['name'] or ''}".strip(), "verify", fields)
        error = None if trace.ok or not trace.errors else trace.errors[-1]
        fields = {"stop": trace.stop_condition or "", "error": f"{error.type}: {error.message}" if error else ""}
        fields["rewards"] = "\n".join(f"{name} {number(it.score)}" for name, it in trace.rewards.items())
        yield self._item("outcome", "outcome", "errors" if error else "end", fields)

    def _of_step(self, step: Step) -> Iterator[Item]:
        if step.copies:
            return
        message, side = step.message, " in a branch" * bool(step.branch)
        node = step.repeats if step.node is None else step.node
        fields = {"reasoning": message.reasoning_content or "", "text": _content(message)}
        if any(fields.values()) or not step.tools:
            yield self._item(message.role, message.role + side, "turns" if node is None else str(node), fields, node)
        for use in step.tools:
            yield self._item("tool", use.call.name + side, use.anchor, _fields_of(use), node)

    def _item(self, kind: str, label: str, place: str, fields: dict[str, str], node: int | None = None) -> Item:
        fields = {name: stripped for name, text in fields.items() if (stripped := text.strip("\n"))}
        return Item(kind, label, f"{self._trace.agent.name}-{place}", fields, node)

    def mask(self, items: list[Item], length: int) -> None:
        runtime = self._trace.runtime
        mask = Mask(runtime and runtime.id, {use.call.id for use in self._conversation.tools})
        for item in items:
            for name, text in item.fields.items():
                item.masked[name] = mask.apply(text, "assistant" if name == "input" else item.kind, length)


def _content(message: Message) -> str:
    """Return a message's text, with a digest for each picture so that two pictures can differ."""
    if not isinstance(message.content, list):
        return message.content or ""
    return "\n".join(str(it.get("text", f"[a picture, {zlib.crc32(encode(it)):08x}]")) for it in message.content)


def _fields_of(use: ToolUse) -> dict[str, str]:
    arguments = trace_view.arguments_of(use.call)
    reported = "" if use.reported_output is None else trace_view.as_text(use.reported_output)
    diffs = (use.report and use.report.diffs) or ()
    return {
        "input": "\n".join(f"{name}: {arguments[name]}" for name in sorted(arguments)).removeprefix(": "),
        "result": _content(use.result) if use.result and use.has_content else reported,
        "diff": "\n".join(f"{diff.path}\n{trace_view.diff_text(diff)}" for diff in diffs),
        "status": "failed" if use.has_failed else "never ended" if use.is_unfinished else "",
    }
