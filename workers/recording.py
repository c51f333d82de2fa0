"""What the parts of a rollout use to record it: an interface for publishing events, and a limit on recorded size."""

from typing import Any, Protocol

from ..schemas.event import EventType
from .failures import LimitExceeded
from .memory import current_share

MAX_RECORDED_BYTES = 64 * 2**20
# Added to each item's size for its memory overhead, so that very many tiny items also reach the limit.
ITEM_OVERHEAD_BYTES = 64


class Events(Protocol):
    """Publishes the events of one attempt."""

    turn: int | None
    """The index of the open turn, or None between turns. Each event is published with the current value."""

    def emit(self, kind: EventType, data: Any) -> None: ...

    def emit_text(self, update_kind: str, text: str) -> None:
        """Publish a chunk of text as an `update` event. Consecutive chunks may be merged into one event."""


class NoEvents:
    """Discards all events, for a rollout that runs without Redis."""

    turn: int | None = None

    def emit(self, kind: EventType, data: Any) -> None:
        pass

    def emit_text(self, update_kind: str, text: str) -> None:
        pass


class SeatEvents:
    """Publishes one seat's events with that seat's turn index. Each event except `update` also names the seat."""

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
    """Counts the bytes that a rollout records of one kind of data."""

    def __init__(self, what: str, limit: int = MAX_RECORDED_BYTES, remedy: str = "reduce the agent's output") -> None:
        self._message = f"{what} exceeded the limit of {limit:,} bytes for one rollout; {remedy}"
        self._left, self._share = limit, current_share.get()

    def spend(self, size: int) -> None:
        """Count one item of `size` bytes. Raises LimitExceeded once the rollout or its worker is over its limit."""
        self._left -= size + ITEM_OVERHEAD_BYTES
        if self._left < 0:
            raise LimitExceeded(self._message)
        if self._share:
            self._share.add(size + ITEM_OVERHEAD_BYTES)
