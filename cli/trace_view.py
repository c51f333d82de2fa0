"""Prepares the parts of a trace for reading, for both `rollstream show` and the dashboard."""

import difflib
import itertools
import json
from typing import Any

from ..pipeline.results.exchanges import text_of
from ..pipeline.results.exports.conversation import named_arguments
from ..pipeline.results.findings import Finding
from ..schemas.messages import Diff, Message, ToolCall
from ..schemas.trace import WireTrace
from .conversation import conversation

__all__ = ["conversation", "text_of"]

PHASES = ("boot", "setup", "agent", "finalize", "scoring")
# Comparing lines takes quadratic time, so a longer diff is shown as all its old lines and then all its new ones.
MAX_COMPARED_LINES = 2000
_SHOWN_APART = ("verify", "steps", "acp_meta", "stderr", "judges", "tool_calls")


def as_text(value: Any, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def arguments_of(call: ToolCall) -> dict[str, str]:
    """Return a tool call's arguments as text by name, so that a command or a file's text keeps its line breaks.

    Arguments that are not a JSON object are returned whole, under an empty name.
    """
    arguments = named_arguments(call)
    return {"": call.arguments} if arguments is None else {name: as_text(it) for name, it in arguments.items()}


def arguments_text(call: ToolCall) -> str:
    arguments = arguments_of(call)
    return "\n".join(f"{name}: {text}" if len(arguments) > 1 else text for name, text in arguments.items())


def whole_text(message: Message) -> str:
    """Return a message's reasoning, text and tool calls as one text."""
    calls = (f"{call.name} {arguments_text(call)}" for call in message.tool_calls or ())
    return "\n".join(filter(None, (message.reasoning_content, text_of(message), *calls)))


def excerpt(text: str, width: int = 160) -> str:
    """Return the start of a text, on one line."""
    return " ".join(text[: 10 * width].split())[:width]


def diff_text(diff: Diff) -> str:
    """Return a diff's lines, each marked as removed (-), added (+) or unchanged."""
    old, new = (diff.old_text or "").splitlines(), (diff.new_text or "").splitlines()
    if diff.new_text_argument:
        new = [f"[the argument {diff.new_text_argument}]"]
    lines = [f"-{line}" for line in old] + [f"+{line}" for line in new]
    if len(lines) <= MAX_COMPARED_LINES:
        lines = list(difflib.unified_diff(old, new, n=len(lines), lineterm=""))[3:]
    return "\n".join(lines)


def diff_runs(diff: Diff) -> list[tuple[str, str]]:
    """Return each run of a diff's lines that have the same mark, with that mark."""
    runs = itertools.groupby(diff_text(diff).split("\n"), lambda line: line[:1])
    return [(mark, "\n".join(lines)) for mark, lines in runs]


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
    columns = {name: it for name, it in trace.task.data.row().items() if name not in said and it not in ("", {})}
    prompt = trace.task.data.prompt
    if trace.turns and prompt and not any(as_text(prompt).strip() in turn.prompt for turn in trace.turns):
        return {"user's situation" if trace.rollout.env == "user-sim" else "prompt": prompt} | columns
    return columns


def other_info(trace: WireTrace) -> dict[str, Any]:
    """Return the keys of `info` that have no place of their own on the page."""
    info = {name: value for name, value in trace.info.items() if name not in _SHOWN_APART}
    # Earlier releases noted that an agent which had crashed did not answer the cancel that followed.
    has_crashed = not trace.ok and trace.errors and trace.errors[-1].type == "AgentCrashed"
    if has_crashed and list(info.get("ignored", {}).get("counts", ())) == ["unanswered_cancel"]:
        del info["ignored"]
    return info


def findings_of(trace: WireTrace, scans: dict[str, dict[str, Finding]]) -> dict[str, Finding]:
    """Return what each scan found in this result. A finding about a result that a retry has replaced is left out."""
    found = {name: findings.get(trace.rollout.id) for name, findings in scans.items()}
    return {name: it for name, it in found.items() if it and it.revision == trace.rollout.revision}


def verdict_of(finding: Finding) -> str:
    return "the scan failed" if finding.flagged is None else "flagged" if finding.flagged else "not flagged"
