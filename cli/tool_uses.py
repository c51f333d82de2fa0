"""Joins what is known of each tool call: the model's call, the result that it got, and what the agent reported."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from ..schemas.encoding import encode
from ..schemas.messages import Message, ToolCall, ToolCallReport
from ..schemas.trace import WireTrace

# Pi and Codex send a command's output in these namespaces of the metadata, and not as the call's content.
TERMINAL_NAMESPACES = ("terminal_output", "terminal_output_delta")
ENDED = ("completed", "failed")


@dataclass(eq=False)
class ToolUse:
    call: ToolCall
    anchor: str = ""
    """The end of its element's id. It is made of the id that the agent reported, so a live page has it too."""
    result: Message | None = None
    result_node: int | None = None
    """None if there is no result, or if its node is shown elsewhere."""
    report: ToolCallReport | None = None
    terminal_output: str | None = None

    @property
    def title(self) -> str | None:
        """The title that the agent last gave the call, unless that is only its name."""
        title = self.report and self.report.title
        return title if title != self.call.name else None

    @property
    def has_content(self) -> bool:
        return bool(self.result and self.result.content)

    @property
    def reported_output(self) -> Any:
        """What the agent reported as the result, unless `result` already has it."""
        output = self.report and self.report.output
        return output if self.has_content else self.terminal_output or output

    @property
    def has_failed(self) -> bool:
        return bool(self.report and self.report.status == "failed")

    @property
    def is_unfinished(self) -> bool:
        """Whether the agent never said that the call had ended. An agent that gives no status says so by a result."""
        if not (report := self.report):
            return False
        return report.status not in ENDED if report.status else not (self.has_content or report.output or report.diffs)


class Reports:
    """Hands out each of a trace's `tool_calls` once, and gives every tool call its anchor."""

    def __init__(self, trace: WireTrace) -> None:
        self._taken: Counter[str] = Counter()
        self._uses = [self._use_of(report) for report in trace.tool_calls]
        self._placed = {(it.report.node, it.report.position): it for it in reversed(self._uses) if it.report}
        self._holders: dict[ToolUse, ToolUse] = {}
        outputs = _terminal_outputs(trace)
        for use in self._uses:
            use.terminal_output = use.report and outputs.get((use.report.turn, use.report.tool_call_id))

    def attach(self, node: int, uses: list[ToolUse]) -> None:
        """Give the node's calls their reports. The node may be a copy of the message that made the calls."""
        for position, use in enumerate(uses):
            if not use.report and (reported := self._placed.pop((node, position), None)):
                use.report, use.anchor, use.terminal_output = reported.report, reported.anchor, reported.terminal_output
                self._holders[reported] = use

    def rest(self, turns: int) -> dict[int, list[tuple[ToolUse, ToolUse | None]]]:
        """Return by turn the reports that no call has taken, each with the turn's next call that has taken one."""
        rest: dict[int, list[tuple[ToolUse, ToolUse | None]]] = defaultdict(list)
        following: dict[int, ToolUse] = {}
        for use in reversed(self._uses):
            turn = max(0, min(use.report.turn if use.report else 0, turns - 1))
            if use in self._holders:
                following[turn] = self._holders[use]
            else:
                rest[turn].append((use, following.get(turn)))
        return {turn: uses[::-1] for turn, uses in rest.items()}

    def new_anchor(self, call_id: str) -> str:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", call_id[:80])
        self._taken[name] += 1
        return f"call-{name}" + (f".{self._taken[name]}" if self._taken[name] > 1 else "")

    def _use_of(self, report: ToolCallReport) -> ToolUse:
        arguments = "{}" if report.arguments is None else encode(report.arguments).decode()
        call = ToolCall(id=report.tool_call_id, name=report.title or report.kind or "tool", arguments=arguments)
        return ToolUse(call, self.new_anchor(report.tool_call_id), report=report)


def _terminal_outputs(trace: WireTrace) -> dict[tuple[int, str], str]:
    """Return the output of each command by its turn and the id of its call."""
    pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
    for namespace in TERMINAL_NAMESPACES:
        values = trace.info.get("acp_meta", {}).get(namespace, [])
        for number, turn in enumerate(trace.turns):
            for value in (values[index] for index in turn.meta.get(namespace, ()) if index < len(values)):
                if isinstance(value, dict) and isinstance(value.get("data"), str):
                    pieces[number, str(value.get("terminal_id"))].append(value["data"])
    return {key: "".join(texts) for key, texts in pieces.items()}
