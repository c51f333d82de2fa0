"""Arranges a trace in reading order, for both `rollstream show` and the dashboard."""

import difflib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..pipeline.results.exports.conversation import main_path, named_arguments
from ..schemas.messages import Diff, Message, ModelCall, ToolCall
from ..schemas.trace import WireTrace

PHASES = ("boot", "setup", "agent", "finalize", "scoring")
# Comparing lines takes quadratic time, so a longer diff is shown as all its old lines and then all its new ones.
MAX_COMPARED_LINES = 2000


@dataclass
class Step:
    """One message of a conversation, with the model call that produced it and the tool calls that it made."""

    node: int
    message: Message
    turn: int | None = None
    """The number, from 1, of the turn that this message starts, if it starts one."""
    call: ModelCall | None = None
    tools: list[tuple[ToolCall, Message | None]] = field(default_factory=list)
    """Each tool call with its result, or with None if no result came."""


@dataclass
class Branch:
    fork: int | None
    """The node that this branch follows, or None if the branch is a separate conversation."""
    steps: list[Step]


def text_of(message: Message) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    return "\n".join(str(part.get("text", "[a picture]")) for part in message.content)


def as_text(value: Any, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def arguments_of(call: ToolCall) -> dict[str, str]:
    """Return a tool call's arguments as text by name, so that a command or a file's text keeps its line breaks.

    Arguments that are not a JSON object are returned whole, under an empty name.
    """
    arguments = named_arguments(call)
    return {"": call.arguments} if arguments is None else {name: as_text(it) for name, it in arguments.items()}


def diff_text(diff: Diff) -> str:
    """Return a diff's lines, each marked as removed (-), added (+) or unchanged."""
    old, new = (diff.old_text or "").splitlines(), (diff.new_text or "").splitlines()
    if diff.new_text_argument:
        new = [f"[the argument {diff.new_text_argument}]"]
    lines = [f"-{line}" for line in old] + [f"+{line}" for line in new]
    if len(lines) <= MAX_COMPARED_LINES:
        lines = list(difflib.unified_diff(old, new, n=len(lines), lineterm=""))[3:]
    return "\n".join(lines)


def branches(trace: WireTrace) -> list[Branch]:
    """Return the conversation that led to the reply, then each other branch: subagents, compactions, side calls."""
    last_child = {node.parent: index for index, node in enumerate(trace.nodes)}
    paths = [main_path(trace)]
    while paths[0] and (following := last_child.get(paths[0][-1])):
        paths[0].append(following)
    visited = set(paths[0])
    for leaf in (index for index in range(len(trace.nodes)) if index not in last_child and index not in visited):
        paths.append([])
        node = leaf
        while node is not None and node not in visited:
            visited.add(node)
            paths[-1].append(node)
            node = trace.nodes[node].parent
        paths[-1].reverse()
    found = [Branch(trace.nodes[path[0]].parent, list(_steps(trace, path))) for path in paths if path]
    _number_turns(trace, found[0].steps if found else [])
    return found


def _steps(trace: WireTrace, path: Iterable[int]) -> Iterator[Step]:
    calls, caller = {call.node: call for call in trace.calls}, None
    for node in path:
        message = trace.nodes[node].message
        unanswered = [None if result else call.id for call, result in caller.tools] if caller else []
        if caller and message.tool_call_id is not None and message.tool_call_id in unanswered:
            position = unanswered.index(message.tool_call_id)
            caller.tools[position] = caller.tools[position][0], message
            continue
        step = Step(node, message, call=calls.get(node), tools=[(call, None) for call in message.tool_calls or []])
        caller = step if message.role == "assistant" else caller
        yield step


def _number_turns(trace: WireTrace, steps: list[Step]) -> None:
    """Mark the user message that starts each turn.

    It is the one that contains the turn's prompt, because agents wrap prompts in their own text and add user messages
    that start no turn.
    """
    turn = 0
    for step in steps:
        may_open = step.message.role == "user" and turn < len(trace.turns)
        if may_open and trace.turns[turn].prompt.strip() in text_of(step.message):
            step.turn = turn = turn + 1


def metadata_timeline(trace: WireTrace) -> list[tuple[int | None, str, Any]]:
    """Return the ACP metadata as (turn, namespace, value), ordered by turn.

    Turns count from 1; None means outside any turn. A trace records the order within a namespace, but not between
    namespaces.
    """
    timeline = []
    for namespace, values in trace.info.get("acp_meta", {}).items():
        turns = {index: number for number, it in enumerate(trace.turns, 1) for index in it.meta.get(namespace, [])}
        reached = 0
        for index, value in enumerate(values):
            reached = turns.get(index, reached)
            timeline.append((reached, turns.get(index), namespace, value))
    return [entry[1:] for entry in sorted(timeline, key=lambda entry: (entry[0], entry[1] is None))]


def verified_steps(info: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each run of the tests in the form of `info.steps`. A task without steps has one, with no name."""
    steps = info.get("steps") or [{"verify": info.get("verify")}]
    return [{"name": None, "gate": None, "artifacts": None} | step for step in steps if step["verify"]]


def test_counts(verify: dict[str, Any]) -> str:
    return ", ".join(f"{count} {status}" for status, count in verify["test_counts"].items() if count)


def seconds_by_phase(trace: WireTrace) -> dict[str, float]:
    return {phase: span.seconds for phase in PHASES if (span := getattr(trace.timing, phase)).end}


def extracted_answers(trace: WireTrace) -> dict[str, str]:
    """Return the answer that each reward took from the reply, by a label that names the reward."""
    answers = trace.info.get("extracted_answers", {})
    return {f"answer for {key}": "(none found)" if answer is None else answer for key, answer in answers.items()}


def task_columns(trace: WireTrace) -> dict[str, Any]:
    """Return the task's columns that the conversation does not already show, such as the expected answer."""
    said = ("id", "prompt", "followups", "system_prompt", "earlier_messages") if trace.turns else ("id",)
    return {name: value for name, value in trace.task.data.row().items() if name not in said and value not in ("", {})}
