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
    """What a session worker adds to the rollout and the attempt, which Redis knows from the fencing token."""

    seq: int
    type: EventType
    turn: int | None
    data: bytes
