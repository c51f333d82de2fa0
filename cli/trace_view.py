"""A trace in the order in which a person reads it, for the terminal and the dashboard alike."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..pipeline.results.exports.conversation import main_path, named_arguments
from ..schemas.messages import Message, ModelCall, ToolCall
from ..schemas.trace import WireTrace

PHASES = ("boot", "setup", "agent", "finalize", "scoring")


@dataclass
class Step:
    node: int
    message: Message
    turn: int | None = None
    """The turn that it opens, from 1."""
    call: ModelCall | None = None
    tools: list[tuple[ToolCall, Message | None]] = field(default_factory=list)
    """Each with its result, if one came."""


@dataclass
class Branch:
    fork: int | None
    """The node that it follows; None for a conversation of its own."""
    steps: list[Step]


def text_of(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    return "\n".join(str(part.get("text", "[a picture]")) for part in message.content)


def as_text(value: Any, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def arguments_of(call: ToolCall) -> dict[str, str]:
    """By name, so that a command or a file's text keeps its lines. What is no object stands under an empty name."""
    arguments = named_arguments(call)
    return {"": call.arguments} if arguments is None else {name: as_text(it) for name, it in arguments.items()}


def branches(trace: WireTrace) -> list[Branch]:
    """The conversation that led to the reply, then each that left it: subagents, compactions, side calls."""
    last_child = {node.parent: index for index, node in enumerate(trace.nodes)}
    paths = [main_path(trace)]
    while paths[0] and (following := last_child.get(paths[0][-1])):
        paths[0].append(following)
    told = set(paths[0])
    for leaf in (index for index in range(len(trace.nodes)) if index not in last_child and index not in told):
        paths.append([])
        node = leaf
        while node is not None and node not in told:
            told.add(node)
            paths[-1].append(node)
            node = trace.nodes[node].parent
        paths[-1].reverse()
    found = [Branch(trace.nodes[path[0]].parent, list(_steps(trace, path))) for path in paths if path]
    _number_turns(trace, found[0].steps if found else [])
    return found


def _steps(trace: WireTrace, path: Iterable[int]) -> Iterator[Step]:
    calls, asker = {call.node: call for call in trace.calls}, None
    for node in path:
        message = trace.nodes[node].message
        unanswered = [None if result else call.id for call, result in asker.tools] if asker else []
        if asker and message.tool_call_id is not None and message.tool_call_id in unanswered:
            position = unanswered.index(message.tool_call_id)
            asker.tools[position] = asker.tools[position][0], message
            continue
        step = Step(node, message, call=calls.get(node), tools=[(call, None) for call in message.tool_calls or []])
        asker = step if message.role == "assistant" else asker
        yield step


def _number_turns(trace: WireTrace, steps: list[Step]) -> None:
    """Agents wrap a prompt in words of their own, and add messages that open no turn."""
    turn = 0
    for step in steps:
        may_open = step.message.role == "user" and turn < len(trace.turns)
        if may_open and trace.turns[turn].prompt.strip() in text_of(step.message):
            step.turn = turn = turn + 1


def metadata_timeline(trace: WireTrace) -> list[tuple[int | None, str, Any]]:
    """Turn from 1, namespace and value. A trace has the order within a namespace, but not between them."""
    timeline = []
    for namespace, values in trace.info.get("acp_meta", {}).items():
        turns = {index: number for number, it in enumerate(trace.turns, 1) for index in it.meta.get(namespace, [])}
        reached = 0
        for index, value in enumerate(values):
            reached = turns.get(index, reached)
            timeline.append((reached, turns.get(index), namespace, value))
    return [entry[1:] for entry in sorted(timeline, key=lambda entry: (entry[0], entry[1] is None))]


def seconds_by_phase(trace: WireTrace) -> dict[str, float]:
    return {phase: span.seconds for phase in PHASES if (span := getattr(trace.timing, phase)).end}


def task_columns(trace: WireTrace) -> dict[str, Any]:
    """What the conversation does not show, such as the right answer."""
    said = ("id", "prompt", "followups", "system_prompt") if trace.turns else ("id",)
    return {name: value for name, value in trace.task.data.row().items() if name not in said and value not in ("", {})}
