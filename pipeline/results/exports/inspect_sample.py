"""One rollout as a sample of Inspect's log."""

from ....schemas.encoding import encode
from ....schemas.episode import WireEpisode
from ....schemas.messages import Error
from ....schemas.trace import WireTrace
from .conversation import main_path
from .inspect_events import Json, SeatEvents, error_of, model_of, timestamp, usage_of

TOTAL = "reward"
_LIMITS = {
    "agent_timeout": "time",
    "max_turns": "turn",
    "max_input_tokens": "token",
    "max_output_tokens": "token",
    "max_total_tokens": "token",
    "max_cost": "cost",
}


def add_usage(totals: dict[str, Json], name: str, usage: Json) -> None:
    """The cost is known only if that of each part is."""
    if earlier := totals.get(name):
        known = {key: [it[key] for it in (earlier, usage) if it[key] is not None] for key in usage}
        usage = {key: sum(values) if values else None for key, values in known.items()}
        usage["total_cost"] = usage["total_cost"] if len(known["total_cost"]) == 2 else None
    totals[name] = usage


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()


def _scores(trace: WireTrace) -> Json | None:
    """A rollout that failed has no score at all, since Inspect would count any value."""
    if not trace.ok:
        return None
    values = {} if trace.reward is None else {TOTAL: trace.reward}
    values |= {f"rewards.{name}": reward.score for name, reward in trace.rewards.items()}
    values |= {f"metrics.{name}": value for name, value in trace.metrics.items()}
    answers = trace.info.get("extracted_answers", {})
    return {name: {"value": value, "answer": answers.get(name)} for name, value in values.items()} or None


def _limit(trace: WireTrace) -> Json | None:
    if not (kind := _LIMITS.get(stop := trace.stop_condition or "")):
        return None
    limit = trace.agent.config.timeout.rollout if kind == "time" else getattr(trace.agent.config, stop, None)
    return {"type": kind, "limit": limit} if limit else None


def _usage(episode: WireEpisode) -> Json:
    by_model, by_seat = {}, {}
    for trace in episode.traces:
        for call in trace.calls:
            if call.usage:
                add_usage(by_model, model_of(trace), usage_of(call.usage, call.cost))
                add_usage(by_seat, trace.agent.name, usage_of(call.usage, call.cost))
    return {"model_usage": by_model, "role_usage": by_seat if len(episode.traces) > 1 else {}}


def _seat_facts(trace: WireTrace) -> Json:
    return trace.model_dump(include={"stop_condition", "reward", "turns", "tools", "info"})


def sample_of(episode: WireEpisode, sample_id: str, epoch: int) -> Json:
    """Its messages are the primary seat's main branch, and its events cover every seat and branch."""
    primary, *others = episode.traces
    timing, task = primary.timing, primary.task.data
    start, end = timing.start, max(timing.start, timing.agent.end, timing.finalize.end, timing.scoring.end)
    pool, events, seats = list[Json](), list[Json](), list[SeatEvents]()
    for trace in episode.traces:
        seats.append(seat := SeatEvents(trace, start, len(pool), trace is primary))
        pool += seat.messages
        events += seat.events()
    scores, earlier, error = _scores(primary), list(primary.errors), None
    if not primary.ok:
        error = error_of(earlier.pop() if earlier else Error(type=primary.status, message="no cause was recorded"))
    at_end = {"timestamp": timestamp(end), "working_start": end - start}
    events += [{"event": "score", **at_end, "scorer": name, "score": score} for name, score in (scores or {}).items()]
    events += [{"event": "error", **at_end, "error": error}] if error else []
    reply = {"message": {"role": "assistant", "content": primary.last_reply}}
    metadata = {"rollout": primary.rollout.id, "status": primary.status, "task": task.row(), **_seat_facts(primary)}
    return {
        "id": sample_id,
        "epoch": epoch,
        "uuid": primary.id,
        "input": _as_text(task.prompt),
        "target": _as_text(task.get("answer", "")),
        "messages": [pool[index] for index in main_path(primary, seats[0].exchanges)],
        "output": {
            "model": model_of(primary),
            "choices": [reply] * bool(primary.turns),
            "completion": primary.last_reply,
        },
        "scores": scores,
        "error": error,
        "error_retries": list(map(error_of, earlier)),
        "limit": _limit(primary),
        "metadata": metadata | ({"seats": {it.agent.name: _seat_facts(it) for it in others}} if others else {}),
        "events": [event | {"uuid": f"{primary.id}-{number}"} for number, event in enumerate(events)],
        "events_data": {"messages": pool, "calls": []},
        "attachments": {},
        "store": {},
        **_usage(episode),
        "started_at": timestamp(start),
        "completed_at": timestamp(end),
        "total_time": end - start,
        "working_time": timing.agent.seconds,
    }


def summary_of(sample: Json) -> Json:
    """Return the sample's row in the viewer's list."""
    kept = ("id", "epoch", "uuid", "scores", "model_usage", "started_at", "completed_at", "total_time", "working_time")
    return {key: sample[key] for key in kept} | {
        "input": sample["input"][:1000],
        "target": sample["target"][:1000],
        "metadata": {key: sample["metadata"][key] for key in ("rollout", "status", "stop_condition")},
        "error": sample["error"] and sample["error"]["message"][:1000],
        "limit": sample["limit"] and sample["limit"]["type"],
        "retries": len(sample["error_retries"]),
        "completed": True,
        "message_count": len(sample["messages"]),
    }
