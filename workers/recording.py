"""What the parts of a rollout record into: an outlet for events, and a bound on what is kept."""

from typing import Any, Protocol

from ..schemas.event import EventType
from .failures import LimitExceeded

MAX_RECORDED_BYTES = 64 * 2**20
# What one more object costs in memory, so that a flood of tiny ones meets the limit too.
ITEM_OVERHEAD_BYTES = 64


class Events(Protocol):
    turn: int | None
    """The open turn's index, which later events carry."""

    def emit(self, kind: EventType, data: Any) -> None: ...

    def emit_text(self, update_kind: str, text: str) -> None:
        """An `update` that is a chunk of text, which may be merged with its neighbours."""


class NoEvents:
    """Events that nobody follows."""

    turn: int | None = None

    def emit(self, kind: EventType, data: Any) -> None:
        pass

    def emit_text(self, update_kind: str, text: str) -> None:
        pass


class SeatEvents:
    """One seat's share of an attempt's events. Each counts its own turns."""

    def __init__(self, events: Events, role: str) -> None:
        self.turn: int | None = None
        self._events, self._role = events, role

    def emit(self, kind: EventType, data: Any) -> None:
        self._events.turn = self.turn
        self._events.emit(kind, data if kind == "update" else data | {"seat": self._role})

    def emit_text(self, update_kind: str, text: str) -> None:
        self._events.turn = self.turn
        self._events.emit_text(update_kind, text)


class SizeLimit:
    def __init__(self, what: str, limit: int = MAX_RECORDED_BYTES, remedy: str = "make the agent say less") -> None:
        self._complaint = f"{what} passed the limit of {limit:,} bytes for one rollout; {remedy}"
        self._left = limit

    def spend(self, size: int) -> None:
        self._left -= size + ITEM_OVERHEAD_BYTES
        if self._left < 0:
            raise LimitExceeded(self._complaint)
