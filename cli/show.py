"""`rollstream show`"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.results.findings import Finding, flagged_results, read_findings
from ..pipeline.results.folder import RunFolder, read_seats
from ..pipeline.results.lines import Outline
from ..schemas.messages import ToolCallReport
from ..schemas.trace import WireTrace
from . import terminal, trace_view
from .conversation import Step
from .exits import Exit
from .formatting import counted, number
from .terminal import dollars
from .tool_uses import ToolUse

SHOWN_CHARACTERS = 4000


def show(folder: Location, rollout: str | None, errors: bool, full: bool, flagged: str | None = None) -> int:
    run, shown, known, is_known = RunFolder(folder), 0, [], not rollout
    uid = run.read_spec().uid
    chosen, scans = None if flagged is None else flagged_results(run, uid, flagged), _scans(run, uid)
    for outline, lines in run.read_traces(uid, Outline):
        known += [outline.rollout.id] if len(known) < 5 else []
        if rollout not in (None, outline.rollout.id, outline.task.key):
            continue
        is_known = True
        if (errors and outline.ok) or (chosen and (outline.rollout.id, outline.revision) not in chosen.results):
            continue
        seats = read_seats(lines, f"{folder}, rollout {outline.rollout.id}")
        for trace in seats:
            findings = trace_view.findings_of(trace, scans) if trace is seats[0] else {}
            terminal.show("\n".join(_Transcript(trace, full).lines(seats, findings)))
        shown += 1
    if not is_known:
        examples = ", ".join(known) or "none yet"
        raise UsageError(f"{folder} has no result for {rollout!r}; give a task id or a rollout id, such as {examples}")
    if not shown:
        kind = "failed or cancelled rollouts" if errors else "rollouts" if flagged else "results yet"
        terminal.say(f"{folder} has no {kind}{f' that the scan {flagged} flagged' if flagged else ''}.")
    if chosen and chosen.note:
        terminal.say(chosen.note)
    return Exit.OK


def _scans(run: RunFolder, uid: str) -> dict[str, dict[str, Finding]]:
    try:
        return read_findings(run, uid)
    except UsageError as problem:
        terminal.say(f"Findings are left out: {problem}")
        return {}


class _Transcript:
    def __init__(self, trace: WireTrace, full: bool) -> None:
        self._trace, self._full = trace, full

    def lines(self, seats: Sequence[WireTrace], findings: dict[str, Finding]) -> Iterator[str]:
        trace = self._trace
        reward = "" if trace.reward is None else f", reward {number(trace.reward)}"
        seat = f", seat {trace.agent.name}" if trace.rollout.seats > 1 else ""
        yield f"=== {trace.rollout.id}{seat}: {trace.status}{reward} ({trace.stop_condition})"
        for name, finding in findings.items():
            yield from self._finding(name, finding)
        for name, value in trace_view.task_columns(trace).items() if trace is seats[0] else ():
            yield self._block(f"task's {name}", trace_view.as_text(value))
        was_in_branch = False
        for section in trace_view.conversation(trace, seats).sections:
            if section.turn:
                yield f"--- turn {section.turn}"
            if section.branch:
                yield f"--- branch {section.branch}, beside the main conversation"
            elif was_in_branch and not section.turn:
                yield "--- the main conversation goes on"
            was_in_branch = bool(section.branch)
            for step in section.steps:
                yield from self._step(step)
        yield "--- outcome"
        yield from self._evidence()
        yield from self._verdict()
        yield ""

    def _finding(self, name: str, finding: Finding) -> Iterator[str]:
        label = f"scan {name}, model-labelled by {finding.model}: {trace_view.verdict_of(finding)}"
        yield self._block(label, finding.error or finding.explanation)
        if finding.steps:
            yield self._block("it cites", ", ".join(step.label for step in finding.steps))

    def _step(self, step: Step) -> Iterator[str]:
        if step.divider:
            yield f"--- {step.divider.lower()}"
        if step.copies:
            copies = (f"#{it.node} (#{it.original}{', changed' if it.changed else ''})" for it in step.copies)
            yield self._block("sent again", ", ".join(copies))
            for copy in step.copies:
                if copy.changed:
                    yield self._block(f"#{copy.node} {copy.changed.role}", trace_view.whole_text(copy.changed))
            return
        node = step.node if step.repeats is None else f"{step.repeats} again,"
        name = step.speaker if node is None else f"#{node} {step.speaker}"
        name += f" ({step.remark})" if step.remark else ""
        if step.message.reasoning_content:
            yield self._block(f"{name} thinks", step.message.reasoning_content)
        if trace_view.text_of(step.message) or not step.tools:
            yield self._block(name, trace_view.text_of(step.message))
        for use in step.tools:
            yield from self._tool(name, use)

    def _tool(self, caller: str, use: ToolUse) -> Iterator[str]:
        yield self._block(f"{caller} calls {use.call.name}", trace_view.arguments_text(use.call))
        if use.title and use.title not in trace_view.arguments_of(use.call).values():
            yield self._block("title", use.title)
        output = use.reported_output
        if use.result and (use.has_content or not (use.is_unfinished or output is not None)):
            node = "" if use.result_node is None else f"#{use.result_node} "
            yield self._block(f"{node}result", trace_view.text_of(use.result))
        elif output is None:
            yield "no output" if use.report and not use.is_unfinished else "no result"
        if output is not None:
            was_unseen = use.report and use.report.node is not None and not use.result
            label = "result that the model never saw" if was_unseen else "result as reported"
            yield self._block(label, trace_view.as_text(output))
        if use.report:
            yield from self._report(use.report, use.is_unfinished)

    def _report(self, report: ToolCallReport, is_unfinished: bool) -> Iterator[str]:
        for diff in report.diffs or ():
            where = f", from line {diff.line}" if diff.line else ""
            yield self._block(f"diff of {diff.path}{where}", trace_view.diff_text(diff))
        if is_unfinished:
            yield self._block("status", f"{report.status or 'pending'}, and it never ended")
        elif report.status == "failed":
            yield "status: failed"

    def _evidence(self) -> Iterator[str]:
        trace, info = self._trace, self._trace.info
        if trace.turns:
            yield self._block("last reply", trace.last_reply)
        for label, answer in trace_view.extracted_answers(trace).items():
            yield self._block(label, answer)
        for turn, namespace, value in trace_view.metadata_timeline(trace):
            when = f"in turn {turn}" if turn else "outside the turns"
            yield self._block(f"metadata {namespace}, {when}", trace_view.as_text(value, None))
        for step in trace_view.verified_steps(info):
            yield from self._verify(step)
        if usage := info.get("box"):
            yield self._block("box", trace_view.as_text(usage, None))
        for key, exchange in info.get("judges", {}).items():
            yield self._block(f"judge of {key}", exchange.get("answer", ""))
        if "stderr" in info and not (trace.errors and trace.errors[-1].message.endswith(info["stderr"].strip())):
            yield self._block("stderr", info["stderr"])

    def _verify(self, step: dict[str, Any]) -> Iterator[str]:
        verify, of_step = step["verify"], f" of {step['name']}" if step["name"] else ""
        ending = "timed out" if verify["timed_out"] else f"exited with {verify['exit_code']}"
        yield self._block(f"verify{of_step} {ending}", verify["stdout"] + verify["stderr"])
        if tests := verify.get("tests"):
            lines = (f"{it['status']} {it['name']}" + (f": {it['message']}" if "message" in it else "") for it in tests)
            listed = "\n".join(terminal.one_line(line, 1000) for line in lines)
            yield self._block(f"tests{of_step}, {trace_view.test_counts(verify)}", listed)
        if step["name"] and "verdict" in verify:
            yield self._block(f"verdict{of_step}", trace_view.as_text(verify["verdict"], None))
        if step["gate"]:
            yield self._block("no later step ran", step["gate"])

    def _verdict(self) -> Iterator[str]:
        trace, usage = self._trace, self._trace.usage
        for error in trace.errors:
            earlier = "earlier " if trace.ok or error is not trace.errors[-1] else ""
            yield self._block(f"{earlier}error {error.type}", f"{error.message}\n{error.traceback or ''}")
        figures = [f"reward {name} {number(it.score)} x {number(it.weight)}" for name, it in trace.rewards.items()]
        figures += [f"metric {name} {number(value)}" for name, value in trace.metrics.items()]
        if trace.calls:
            tokens = f"{usage.input_tokens:,} in, {usage.completion_tokens:,} out"
            reasoning = f" ({usage.reasoning_tokens:,} reasoning)" if usage.reasoning_tokens else ""
            figures.append(f"{counted(len(trace.calls), 'model call')}, {tokens}{reasoning}")
        if trace.cost is not None:
            figures.append(dollars(trace.cost))
        figures += [f"{phase} {seconds:.2f} s" for phase, seconds in trace_view.seconds_by_phase(trace).items()]
        figures += [f"worker {trace.rollout.worker}"] if trace.rollout.worker else []
        yield terminal.one_line("; ".join(figures), 2000)

    def _block(self, label: str, text: str) -> str:
        """Format labelled text.

        Each line of multi-line text gets a "|" prefix, so that an agent's text cannot be mistaken for this command's
        own output.
        """
        text, half = text.replace("\r\n", "\n").strip("\n"), SHOWN_CHARACTERS // 2
        if len(text) > SHOWN_CHARACTERS and not self._full:
            text = f"{text[:half]}\n[{len(text) - 2 * half:,} more characters; see --full]\n{text[-half:]}"
        label = terminal.one_line(label)
        return f"{label}:\n  | " + text.replace("\n", "\n  | ") if "\n" in text else f"{label}: {text}"
