"""Builds a partial trace of a running rollout from its events."""

from typing import Any

from ...configs.env import PRIMARY
from ...schemas.encoding import decode
from ...schemas.job import Job, RunSpec
from ...schemas.messages import Error, ModelCall, text_part
from ...schemas.task import Task, TaskInfo
from ...schemas.trace import Turn, WireTrace
from ...workers.harnesses.tool_records import tool_records
from ...workers.harnesses.update_messages import UpdateMessages, chunk_text
from ...workers.recording import SizeLimit

MISSING = "[This part is not in the events stream. The finished trace will have it.]"
TOO_LARGE = "[This is too large for the live view. The finished trace will have it.]"


class _Seat:
    def __init__(self, trace: WireTrace) -> None:
        self.trace = trace
        self.messages = UpdateMessages(None, (), SizeLimit("", limit=2**62))

    def add(self, kind: str, in_turn: bool, data: dict[str, Any]) -> None:
        trace = self.trace
        if kind == "turn.started" or (in_turn and not trace.turns):
            trace.turns.append(Turn(prompt=data.get("prompt", TOO_LARGE if kind == "turn.started" else MISSING)))
            self.messages.add_prompt(trace.turns[-1].prompt, ())
        if "truncated" in data and "start" in data:
            if kind not in ("update", "turn.ended") or "left_out" not in data:
                return
            data = _with_placeholders(data)
        # A tool call may end after its turn has.
        if kind == "update" and (in_turn or (trace.turns and data["sessionUpdate"] == "tool_call_update")):
            self.messages.add_update(data, chunk_text(data))
        elif kind == "turn.ended":
            trace.turns[-1].reply, trace.turns[-1].stop_reason = data["reply"], data["stop_reason"]
        elif kind == "model.call":
            # Drop the call's node index: it refers to the gateway's nodes, and this trace builds its nodes from
            # updates.
            trace.calls.append(ModelCall.model_validate(data | {"node": None}))
        elif kind == "meta":
            history = trace.info.setdefault("acp_meta", {}).setdefault(data["namespace"], [])
            if in_turn:
                trace.turns[-1].meta.setdefault(data["namespace"], []).append(len(history))
            history.append(data["value"])
        elif kind == "rollout.retried":
            trace.errors.append(Error(type=data["type"], message=data["message"]))


def _with_placeholders(data: dict[str, Any]) -> dict[str, Any]:
    """Return the data of an event that was too large, with a note in the place of what it lacks."""
    left_out, note = data["left_out"], text_part(TOO_LARGE)
    filled = {"sessionUpdate": "", "stop_reason": None, "reply": TOO_LARGE} | data
    if "rawInput" in left_out:
        filled["rawInput"] = {"input": TOO_LARGE}
    if "content" in left_out or "rawOutput" in left_out:
        is_of_tool = filled["sessionUpdate"] in ("tool_call", "tool_call_update")
        filled["content"] = [{"type": "content", "content": note}] if is_of_tool else note
    return filled


def live_traces(spec: RunSpec, rollout: str, task: bytes, events: list[dict[str, str]]) -> list[WireTrace]:
    job, known = Job.first(spec, rollout), Task.model_validate(decode(task)) if task else Task(info=TaskInfo())
    seats, role = {PRIMARY: _Seat(spec.new_trace(job, known))}, PRIMARY
    for event in events:
        data = decode(event["data"])
        # An update does not name its seat, so it belongs to the seat that was named last.
        role = role if event["type"] == "update" else data.get("seat", role)
        seats[role] = seats.get(role) or _Seat(spec.new_trace(job, known, role))
        seats[role].add(event["type"], bool(event["turn"]), data)
    worker = decode(events[0]["data"]).get("worker") if events and events[0]["type"] == "rollout.started" else None
    for seat in seats.values():
        seat.trace.nodes = seat.messages.nodes()
        seat.trace.info["tool_calls"] = tool_records(seat.messages.tool_reports, seat.trace.nodes)
        seat.trace.rollout.worker = worker
        seat.trace.rollout.attempt = int(events[-1]["attempt"]) if events else 0
    return [seat.trace for seat in seats.values()]
