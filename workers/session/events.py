"""Buffers one attempt's events until they have been published to Redis."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...schemas.encoding import decode, encode, whole_characters
from ...schemas.event import Event, EventType
from ..recording import ITEM_OVERHEAD_BYTES
from ..redaction import Redactor

MAX_EVENT_BYTES = 64 * 2**10
MAX_PENDING_BYTES = 2 * 2**20
MAX_WORKERS_PENDING_BYTES = 64 * 2**20
MERGED_CHARACTERS = 8 * 2**10
MAX_KEPT_FIELD_BYTES = 4 * 2**10
# What a watcher needs in order to place an event that was too large, such as the tool call that it ends.
KEPT_FIELDS = ("seat", "stop_reason", "sessionUpdate", "toolCallId", "name", "title", "kind", "status", "rawInput")


@dataclass
class Pending:
    """The size of all the unpublished events of a worker."""

    bytes: int = 0


class EventBuffer:
    """Numbers and redacts events, and merges consecutive chunks of text into one event."""

    def __init__(self, redactor: Redactor, on_pending: Callable[[], None], total: Pending | None = None) -> None:
        self.turn: int | None = None
        self._redactor = redactor
        self._on_pending = on_pending
        self._pending: deque[Event] = deque()
        self._pending_bytes, self._total = 0, total or Pending()
        self._seq = 1  # Event 1, rollout.started, is added by Redis when the job is taken.
        self._text = self._text_kind = ""
        self._text_turn: int | None = None
        self.has_model_answer = False

    def emit(self, kind: EventType, data: Any) -> None:
        # Only turn events and tool calls end a message. Any other event may arrive in the middle of a secret, so text
        # that could be the start of one stays buffered.
        ends_message = kind.startswith("turn.") or (kind == "update" and data["sessionUpdate"] == "tool_call")
        self._flush_text(whole=ends_message)
        self._add(kind, self.turn, data)
        self.has_model_answer |= kind == "model.call" and not data.get("error")

    def emit_text(self, update_kind: str, text: str) -> None:
        if (update_kind, self.turn) != (self._text_kind, self._text_turn):
            self._flush_text(whole=True)
            self._text_kind, self._text_turn = update_kind, self.turn
        self._text += text
        if len(self._text) > MERGED_CHARACTERS:
            self._flush_text(whole=False)
        self._on_pending()

    def pending(self, last: bool = False) -> list[Event]:
        """Return the events that are not known to be in Redis.

        They stay buffered until `sent` is called. With `last`, text that was held back is included.
        """
        self._flush_text(whole=last)
        return list(self._pending)

    def sent(self, seq: int) -> None:
        """Drop the events up to and including `seq`, which Redis has stored."""
        while self._pending and self._pending[0].seq <= seq:
            self._count(-len(self._pending.popleft().data) - ITEM_OVERHEAD_BYTES)

    def close(self) -> None:
        self._count(-self._pending_bytes)
        self._total = Pending()

    def _count(self, size: int) -> None:
        self._pending_bytes += size
        self._total.bytes += size

    def _flush_text(self, whole: bool) -> None:
        if not self._text:
            return
        text = self._redactor.text(self._text)
        # Hold back an ending that could be the start of a secret or half of a surrogate pair, until the next chunk.
        held = 0 if whole else self._redactor.partial_secret_length(text) or int("\ud800" <= text[-1] <= "\udbff")
        text, self._text = text[: len(text) - held], text[len(text) - held :]
        if text:
            content = {"type": "text", "text": whole_characters(text)}
            self._add("update", self._text_turn, {"sessionUpdate": self._text_kind, "content": content})

    def _add(self, kind: EventType, turn: int | None, value: Any) -> None:
        self._seq += 1
        # If Redis cannot keep up, drop events to bound memory. Watchers see a gap in `seq`; the trace is still
        # complete. When the whole worker holds too much, an attempt that says little still loses nothing.
        most = MAX_EVENT_BYTES if self._total.bytes > MAX_WORKERS_PENDING_BYTES else MAX_PENDING_BYTES
        if self._pending_bytes > most and not kind.startswith("turn."):
            return
        data = self._redactor.encode(value)
        if len(data) > MAX_EVENT_BYTES:
            data = self._truncated(value, data)
        self._pending.append(Event(self._seq, kind, turn, data))
        self._count(len(data) + ITEM_OVERHEAD_BYTES)
        self._on_pending()

    def _truncated(self, value: dict[str, Any], data: bytes) -> bytes:
        fields = {key: self._redactor.encode(value[key]) for key in KEPT_FIELDS if key in value}
        kept = {key: decode(it) for key, it in fields.items() if len(it) <= MAX_KEPT_FIELD_BYTES}
        left_out = [key for key in (*fields, "content", "rawOutput") if key not in kept and value.get(key)]
        start = data[:2000].decode(errors="ignore")
        return encode({"truncated": len(data), "start": start, "left_out": left_out} | kept)
