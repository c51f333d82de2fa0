"""Describes a stored result to Redis. It reads only the fields that Redis keeps, so no other part can fail it."""

from typing import Any

import msgspec

from ...configs.env import PRIMARY
from ...schemas.trace import status_of


class _Rollout(msgspec.Struct):
    id: str
    revision: int
    attempt: int = 1
    group_size: int = 1
    policy_version: int | None = None


class _Agent(msgspec.Struct):
    name: str = PRIMARY


class _Seat(msgspec.Struct):
    rollout: _Rollout
    ok: bool
    agent: _Agent = msgspec.field(default_factory=_Agent)
    is_completed: bool = False
    stop_condition: str | None = None
    reward: float | None = None
    errors: list[msgspec.Raw] = []


def describe_stored(lines: bytes) -> dict[str, Any]:
    """Return a result as the script takes it, from its line for each seat. Raises ValueError."""
    primary, *others = (msgspec.json.decode(line, type=_Seat) for line in lines.strip().split(b"\n"))
    rollout, named = primary.rollout, [(PRIMARY, primary), *((it.agent.name, it) for it in others)]
    return {
        "rollout": rollout.id,
        "revision": rollout.revision,
        "attempt": rollout.attempt,
        "status": status_of(primary.ok, primary.stop_condition),
        "errors": b"".join(bytes(error) + b"\n" for error in primary.errors).decode(),
        "finished": primary.is_completed,
        "group_size": rollout.group_size,
        "policy_version": "" if rollout.policy_version is None else str(rollout.policy_version),
        "seats": [{"name": name, "reward": "" if it.reward is None else repr(it.reward)} for name, it in named],
    }
