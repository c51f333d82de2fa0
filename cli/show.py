"""`rollstream show`"""

from collections.abc import Iterator
from typing import Any

from ..configs.errors import UsageError
from ..pipeline.files.base import Location
from ..pipeline.results.folder import RunFolder, read_seats
from ..pipeline.results.lines import Outline
from ..schemas.messages import ToolCallReport
from ..schemas.trace import WireTrace
from . import terminal, trace_view
from .exits import Exit
from .terminal import dollars

SHOWN_CHARACTERS = 4000


def show(folder: Location, rollout: str | None, errors: bool, full: bool) -> int:
    run, shown, known = RunFolder(folder), 0, []
    for outline, lines in run.read_traces(run.read_spec().uid, Outline):
        known += [outline.rollout.id] if len(known) < 5 else []
        if rollout in (None, outline.rollout.id, outline.task.key) and not (errors and outline.ok):
            for trace in read_seats(lines, f"{folder}, rollout {outline.rollout.id}"):
                terminal.show("\n".join(_Transcript(trace, full).lines()))
            shown += 1
    if not shown and rollout and not errors:
        examples = ", ".join(known) or "none yet"
        raise UsageError(f"{folder} has no result for {rollout!r}; give a task id or a rollout id, such as {examples}")
    if not shown:
        terminal.say(f"{folder} has no {'failed or cancelled rollouts' if errors else 'results yet'}.")
    return Exit.OK


class _Transcript:
    def __init__(self, trace: WireTrace, full: bool) -> None:
        self._trace, self._full = trace, full
        self._reports = {(report.node, report.position): report for report in trace.tool_calls}

    def lines(self) -> Iterator[str]:
        trace = self._trace
        reward = "" if trace.reward is None else f", reward {trace.reward:g}"
        seat = f", seat {trace.agent.name}" if trace.rollout.seats > 1 else ""
        yield f"=== {trace.rollout.id}{seat}: {trace.status}{reward} ({trace.stop_condition})"
        for name, value in trace_view.task_columns(trace).items():
            yield self._block(f"task's {name}", trace_view.as_text(value))
        for number, branch in enumerate(trace_view.branches(trace)):
            if number:
                yield f"--- branch {number}, " + ("on its own" if branch.fork is None else f"after #{branch.fork}")
            for step in branch.steps:
                yield from self._step(step)
        yield "--- outcome"
        yield from self._evidence()
        yield from self._verdict()
        yield ""

    def _step(self, step: trace_view.Step) -> Iterator[str]:
        if step.turn:
            yield f"--- turn {step.turn}"
        name = f"#{step.node} {step.message.role}"
        if step.message.reasoning_content:
            yield self._block(f"{name} thinks", step.message.reasoning_content)
        if trace_view.text_of(step.message) or not step.tools:
            yield self._block(name, trace_view.text_of(step.message))
        for position, (call, result) in enumerate(step.tools):
            arguments = trace_view.arguments_of(call)
            text = "\n".join(f"{key}: {it}" if len(arguments) > 1 else it for key, it in arguments.items())
            yield self._block(f"{name} calls {call.name}", text)
            report = self._reports.get((step.node, position))
            if result:
                yield self._block("result", trace_view.text_of(result))
            elif not report or report.output is None:
                yield "no result"
            if report:
                yield from self._report(report, "result as reported" if result else "result that the model never saw")

    def _report(self, report: ToolCallReport, output_label: str) -> Iterator[str]:
        if report.output is not None:
            yield self._block(output_label, trace_view.as_text(report.output))
        for diff in report.diffs or ():
            where = f", from line {diff.line}" if diff.line else ""
            yield self._block(f"diff of {diff.path}{where}", trace_view.diff_text(diff))
        if report.status not in (None, "completed"):
            yield self._block("status", report.status + (f" ({report.title})" if report.title else ""))

    def _evidence(self) -> Iterator[str]:
        trace, info = self._trace, self._trace.info
        for report in (report for report in trace.tool_calls if report.node is None):
            yield self._block(f"tool call reported in turn {report.turn + 1}", report.title or report.tool_call_id)
            yield from self._report(report, "result as reported")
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
        figures = [f"reward {name} {it.score:g} x {it.weight:g}" for name, it in trace.rewards.items()]
        figures += [f"metric {name} {value:g}" for name, value in trace.metrics.items()]
        if trace.calls:
            figures.append(f"{len(trace.calls)} model calls, {usage.input_tokens} in, {usage.completion_tokens} out")
        if trace.cost is not None:
            figures.append(dollars(trace.cost))
        figures += [f"{phase} {seconds:.2f} s" for phase, seconds in trace_view.seconds_by_phase(trace).items()]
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
