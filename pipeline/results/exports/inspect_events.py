"""One seat's messages and events in Inspect's format. Inspect's viewer builds its transcript from the events."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from ....schemas.encoding import dig, encode
from ....schemas.messages import Error, ModelCall, ToolCall, ToolCallReport, Usage
from ....schemas.trace import WireTrace
from ..exchanges import Exchange, exchanges_of
from .conversation import named_arguments

Json = dict[str, Any]
_STOP_REASONS = {"stop": "stop", "length": "max_tokens", "tool_calls": "tool_calls"}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def model_of(trace: WireTrace) -> str:
    return trace.agent.config.model or f"{trace.agent.config.harness.id}/own-model"


def usage_of(usage: Usage, cost: float | None) -> Json:
    """As in a trace, Inspect's input tokens do not count the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.input_tokens + usage.completion_tokens,
        "input_tokens_cache_read": usage.cached_input_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "total_cost": cost,
    }


def error_of(error: Error) -> Json:
    message = f"{error.type}: {error.message}"
    # The viewer shows only the traceback.
    traceback = f"{error.traceback}\n{message}" if error.traceback else message
    return {"message": message, "traceback": traceback, "traceback_ansi": traceback}


def _part(part: Json) -> Json:
    if "text" in part:
        return {"type": "text", "text": str(part["text"])}
    # A viewer would fetch any other URL, and Inspect reads a path as a file of the reader's own machine.
    if (url := str(dig(part, "image_url", "url"))).startswith("data:image/"):
        return {"type": "image", "image": url}
    return {"type": "text", "text": f"[image: {url[:2000]}]"}


def _tool_call(call: ToolCall) -> Json:
    arguments = named_arguments(call)
    as_object = {"input": call.arguments} if arguments is None else arguments
    return {"id": call.id, "function": call.name, "arguments": as_object}


class SeatEvents:
    def __init__(self, trace: WireTrace, start: float, first_message: int, is_primary: bool) -> None:
        """`start` is the rollout's start, and `first_message` the place of this seat's first in the sample's pool."""
        self._trace, self._start, self._first, self._now = trace, start, first_message, start
        self._names = {call.id: call.name for node in trace.nodes for call in node.message.tool_calls or ()}
        # The viewer folds a span away as a subagent, so the primary seat has none.
        self._span = None if is_primary else f"seat-{trace.agent.name}"
        self.messages = [self._message(index) for index in range(len(trace.nodes))]
        """One for each node."""
        self.exchanges = exchanges_of(trace)

    def _message(self, index: int) -> Json:
        node = self._trace.nodes[index]
        message, content = node.message, node.message.content or ""
        content = content if isinstance(content, str) else list(map(_part, content))
        if message.reasoning_content:
            said = [{"type": "text", "text": content}] if isinstance(content, str) and content else content or []
            content = [{"type": "reasoning", "reasoning": message.reasoning_content}, *said]
        record: Json = {"id": f"{self._trace.agent.name}-{index}", "role": message.role, "content": content}
        if message.role == "tool":
            record |= {"tool_call_id": message.tool_call_id, "function": self._names.get(message.tool_call_id or "")}
        if message.role == "assistant" and message.tool_calls:
            record["tool_calls"] = list(map(_tool_call, message.tool_calls))
        return record | ({"source": "generate"} if node.sampled else {})

    def events(self) -> list[Json]:
        """Return each model call, on every branch, with the tool calls that it made."""
        trace, exchanges = self._trace, self.exchanges
        following: dict[Exchange | None, list[Exchange]] = defaultdict(list)
        for exchange in exchanges:
            following[exchange.previous].append(exchange)
        reports = trace.tool_calls
        placed = {(report.node, report.position): report for report in reports}
        failed = [call for call in trace.calls if call.node is None]
        events = [self._event("span_begin", id=self._span, type="agent", name=trace.agent.name)] if self._span else []
        for exchange in exchanges:
            if exchange.answer is None or trace.nodes[exchange.answer].message.role != "assistant":
                continue
            call, later = exchange.call or ModelCall(), following[exchange]
            while failed and failed[0].time.start < call.time.start:
                events.append(self._model_event(failed.pop(0), None))
            events.append(self._model_event(call, exchange.answer))
            results = self._results(later)
            for position, tool_call in enumerate(trace.nodes[exchange.answer].message.tool_calls or ()):
                # A report may name the copy of the answer that the agent sent back.
                places = ((node, position) for node in (exchange.answer, *(it.follows for it in later)))
                report = next((placed.pop(place) for place in places if place in placed), None)
                result = results[tool_call.id].pop(0) if results.get(tool_call.id) else None
                events.append(self._tool_event(_tool_call(tool_call), result, report))
        events += [self._model_event(call, None) for call in failed]
        for report in (report for report in reports if report.node is None):
            arguments = report.arguments if isinstance(report.arguments, dict) else {"input": report.arguments or ""}
            made = {
                "id": report.tool_call_id,
                "function": report.title or report.kind or "tool",
                "arguments": arguments,
            }
            events.append(self._tool_event(made, None, report))
        self._now = max(self._now, trace.timing.agent.end)
        return events + ([self._event("span_end", id=self._span)] if self._span else [])

    def _results(self, later: list[Exchange]) -> dict[str | None, list[Json]]:
        """Return by the call's id the tool messages of the requests that go on from one answer."""
        results: dict[str | None, list[Json]] = defaultdict(list)
        for node in dict.fromkeys(node for exchange in later for node in exchange.news):
            if (message := self._trace.nodes[node].message).role == "tool":
                results[message.tool_call_id].append(self.messages[node])
        return results

    def _event(self, kind: str, **fields: Any) -> Json:
        times = {"timestamp": timestamp(self._now), "working_start": max(0.0, self._now - self._start)}
        return {"event": kind, "span_id": self._span, **times, **fields}

    def _model_event(self, call: ModelCall, index: int | None) -> Json:
        """The input is given as ranges of the sample's pool, or a long conversation would take quadratic space."""
        ranges: list[list[int]] = []
        for place in (self._first + it for it in self._trace.path(index)[:-1]):
            if ranges and ranges[-1][1] == place:
                ranges[-1][1] += 1
            else:
                ranges.append([place, place + 1])
        model, reason = model_of(self._trace), _STOP_REASONS.get(call.finish_reason or "", "unknown")
        choices = [] if index is None else [{"message": self.messages[index], "stop_reason": reason}]
        output = {"model": model, "choices": choices, "usage": call.usage and usage_of(call.usage, call.cost)}
        self._now = call.time.start or self._now
        event = self._event("model", model=model, input=[], input_refs=ranges, output=output)
        self._now = max(self._now, call.time.end)
        event |= {"tools": [], "tool_choice": "auto", "config": {}, "completed": timestamp(self._now)}
        return event | {"working_time": call.time.seconds, "error": call.error and error_of(call.error)["message"]}

    def _tool_event(self, call: Json, result: Json | None, report: ToolCallReport | None) -> Json:
        event = self._event("tool", **call, completed=timestamp(self._now))
        if result:
            event |= {"result": result["content"], "message_id": result["id"]}
        elif report and report.output is not None:
            event["result"] = report.output if isinstance(report.output, str) else encode(report.output).decode()
        elif not report or report.status != "completed":
            event["error"] = {"type": "unknown", "message": "No result was recorded."}
        if report and report.status == "failed":
            said = event.get("result") if isinstance(event.get("result"), str) else ""
            event["error"] = {"type": "unknown", "message": said or "The agent reported that the call failed."}
        return event | ({"metadata": report.model_dump(exclude={"arguments", "output"})} if report else {})
