"""Chooses what a judge sees of a trace, as a list of named sections."""

from collections import defaultdict
from typing import NamedTuple

from ...pipeline.tasks.answers.texts import as_text
from ...schemas.messages import Message
from ...schemas.thinking import without_thinking
from ...schemas.trace import WireTrace

MAX_STEP_CHARACTERS = 4000
MAX_WORK_CHARACTERS = 100_000
# What the tags around a section take, so that very many short steps are bounded too.
_TAG_CHARACTERS = 50


class Section(NamedTuple):
    name: str
    text: str


Step = tuple[int, Section]
"""A section of the agent's work, with the index of its turn."""


def sections_of(trace: WireTrace, with_work: bool) -> list[Section]:
    """Return the prompts and the replies, without thinking. `with_work` adds each turn's tool calls and results."""
    work: dict[int, list[Section]] = defaultdict(list)
    for index, section in _bounded(_steps(trace)) if with_work else ():
        work[min(index, len(trace.turns) - 1)].append(section)
    sections = [Section("system-prompt", trace.task.data.system_prompt)] if trace.task.data.system_prompt else []
    sections += [Section(f"earlier-{it['role']}", it["content"]) for it in trace.task.data.earlier_messages]
    for index, turn in enumerate(trace.turns):
        name = "final-reply" if index == len(trace.turns) - 1 else "reply"
        sections += [Section("user", turn.prompt), *work[index], Section(name, without_thinking(turn.reply))]
    return sections


def _text_of(message: Message) -> str:
    if isinstance(message.content, list):
        return "\n".join(str(part.get("text", "[a picture]")) for part in message.content)
    return message.content or ""


def _steps(trace: WireTrace) -> list[Step]:
    """Return the tool calls in the order in which they were made, each followed by its result.

    Every branch counts, since a compaction or a subagent leaves work outside the branch of the last reply.
    """
    reports = trace.tool_calls
    placed, results = {(report.node, report.position): report for report in reports}, _results(trace)
    steps: list[Step] = []
    begun, seen = 0, set[tuple[str, str, str]]()
    for index, node in enumerate(trace.nodes):
        message = node.message
        if message.role == "user" and begun < len(trace.turns):
            begun += trace.turns[begun].prompt.strip() in _text_of(message)
        for position, call in enumerate(message.tool_calls or ()):
            # An agent that rewrites its history sends earlier calls again.
            if not node.sampled and (call.id, call.name, call.arguments) in seen:
                continue
            seen.add((call.id, call.name, call.arguments))
            report = placed.get((index, position))
            turn = report.turn if report else max(0, begun - 1)
            if not position and (remark := without_thinking(_text_of(message)).strip()):
                steps.append((turn, Section("remark", remark)))
            steps.append((turn, Section("tool-call", f"{call.name} {call.arguments}")))
            if (result := results.get((index, call.id), report and report.output)) is not None:
                steps.append((turn, Section("tool-result", as_text(result))))
    for report in (report for report in reports if report.node is None):
        arguments = "" if report.arguments is None else as_text(report.arguments)
        steps.append((report.turn, Section("tool-call", f"{report.title or report.kind or ''} {arguments}".strip())))
        if report.output is not None:
            steps.append((report.turn, Section("tool-result", as_text(report.output))))
    return sorted(steps, key=lambda step: step[0])


def _results(trace: WireTrace) -> dict[tuple[int | None, str | None], str]:
    """Return the text of each tool message, by the node and the id of the call that it answers."""
    callers: dict[str | None, int] = {}
    results = {}
    for index, node in enumerate(trace.nodes):
        callers |= {call.id: index for call in node.message.tool_calls or () if node.sampled or call.id not in callers}
        if node.message.role == "tool":
            call = node.message.tool_call_id
            results.setdefault((callers.get(call), call), _text_of(node.message))
    return results


def _bounded(steps: list[Step]) -> list[Step]:
    """Cut the middle out of each long step, and then out of the list of steps, and say so in both places."""
    steps = [(turn, Section(name, _shortened(text))) for turn, (name, text) in steps]
    sizes = [len(section.text) + _TAG_CHARACTERS for _, section in steps]
    if sum(sizes) <= MAX_WORK_CHARACTERS:
        return steps
    head, tail = _fitting(sizes), len(steps) - _fitting(sizes[::-1])
    note = Section("left-out", f"{tail - head} tool calls, results and remarks are left out here.")
    return [*steps[:head], (steps[head][0], note), *steps[tail:]]


def _fitting(sizes: list[int]) -> int:
    """Return how many of the first steps fit in half of the limit."""
    room = MAX_WORK_CHARACTERS // 2
    for count, size in enumerate(sizes):
        if (room := room - size) < 0:
            return count
    return len(sizes)


def _shortened(text: str) -> str:
    half = MAX_STEP_CHARACTERS // 2
    if len(text) <= MAX_STEP_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out here]\n{text[-half:]}"
