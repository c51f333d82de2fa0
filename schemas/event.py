"""An entry of a run's events stream."""

from typing import Literal, NamedTuple

EventType = Literal[
    "rollout.started",
    "turn.started",
    "update",
    "meta",
    "model.call",
    "turn.ended",
    "rollout.completed",
    "rollout.retried",
    "rollout.scored",
]


class Event(NamedTuple):
    """An event as a session worker sends it. Redis adds the rollout and the attempt of the job that it belongs to."""

    seq: int
    type: EventType
    turn: int | None
    data: bytes
