"""What an agent said over a session: its turns, its metadata, and whatever did not belong."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...configs.harness import MetadataConfig
from ...schemas.encoding import decode, encode
from ...schemas.messages import Node, text_part
from ...schemas.trace import Turn
from ..host.process import Tail
from ..recording import Events, SizeLimit
from ..redaction import head, tail
from .update_messages import UpdateMessages, chunk_text

STDERR_TAIL_BYTES = 16 * 2**10
MAX_EXAMPLES = 20
# Every kind that the ACP SDK knows. A test compares the two, since importing the SDK here would take a second.
KNOWN_UPDATES = frozenset({
    "user_message_chunk", "agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan",
    "plan_update", "plan_removed", "available_commands_update", "current_mode_update", "config_option_update",
    "session_info_update", "usage_update", "notice", "compaction_update", "compaction_summary_chunk",
    "prompt_suggestions_update", "cursor_update", "subagent_update", "session_message", "session_message_chunk",
})  # fmt: skip


@dataclass
class _OpenTurn:
    record: Turn
    reply: list[str] = field(default_factory=list)
    message_id: Any = None
    called_tool: bool = False


class Transcript:
    def __init__(self, events: Events, metadata: MetadataConfig, system_prompt: str | None) -> None:
        self.turns: list[Turn] = []
        self.stderr = Tail(STDERR_TAIL_BYTES)
        self.reports: dict[str, Any] = {}
        """Further keys of the trace's `info`, such as what the agent says of itself."""
        self._permissions: list[dict[str, Any]] = []
        self._events = events
        self._open: _OpenTurn | None = None
        self._size_limit = SizeLimit("the agent's output")
        self._messages = UpdateMessages(system_prompt, self._size_limit)
        # Kept as JSON, because parsed objects take many times the bytes that the limit counts.
        self._meta: dict[str, list[bytes]] = {}
        self._meta_size_limit = SizeLimit("metadata", metadata.max_bytes, "raise harness.metadata.max_bytes")
        self._outside: list[bytes] = []
        self._oddities: Counter[str] = Counter()
        self._examples: list[dict[str, str]] = []

    def open_turn(self, prompt: str, images: Sequence[str] = ()) -> None:
        self._events.turn = len(self.turns)
        self._open = _OpenTurn(Turn(prompt=prompt))
        self.turns.append(self._open.record)
        self._messages.add_prompt(prompt, images)
        self._events.emit("turn.started", {"prompt": prompt})

    def close_turn(self, stop_reason: str | None) -> None:
        if turn := self._open:
            self._open = None
            turn.record.reply, turn.record.stop_reason = "".join(turn.reply), stop_reason
            self._events.emit("turn.ended", {"stop_reason": stop_reason, "reply": turn.record.reply})
            self._events.turn = None

    def add_update(self, update: dict[str, Any]) -> None:
        """Record the body of a `session/update`. Raises LimitExceeded."""
        kind, text = update["sessionUpdate"], chunk_text(update)
        if kind not in KNOWN_UPDATES:
            self.note_oddity("unknown_update", kind)
        if text is None:
            self._events.emit("update", update)
        else:
            self._events.emit_text(kind, text)
        if not self._open:
            self._outside.append(encode(update))
            self._size_limit.spend(len(self._outside[-1]))
            return
        self._messages.add_update(update, text)
        turn = self._open
        turn.called_tool |= kind == "tool_call"
        if kind == "agent_message_chunk" and text is not None:
            # The reply is the turn's last message. A new id begins one; without ids, so does a tool call.
            message_id = update.get("messageId")
            begins = turn.called_tool and text.strip() if message_id is None else message_id != turn.message_id
            if begins:
                turn.message_id, turn.called_tool, turn.reply = message_id, False, []
            turn.reply.append(text)

    def add_text(self, text: str) -> None:
        """For a harness that has no updates: the next part of the reply. Raises LimitExceeded."""
        self.add_update({"sessionUpdate": "agent_message_chunk", "content": text_part(text)})

    def add_meta(self, namespace: str, value: Any) -> None:
        """Raises LimitExceeded."""
        encoded = encode(value)
        self._meta_size_limit.spend(len(namespace) + len(encoded))
        history = self._meta.setdefault(namespace, [])
        if self._open:
            self._open.record.meta.setdefault(namespace, []).append(len(history))
        self._events.emit("meta", {"namespace": namespace, "index": len(history), "value": value})
        history.append(encoded)

    def last_meta(self, namespace: str) -> Any:
        return decode(self._meta[namespace][-1]) if namespace in self._meta else None

    def add_permission(self, record: dict[str, Any]) -> None:
        """Raises LimitExceeded."""
        self._size_limit.spend(len(encode(record)) + 512)
        self._permissions.append({"turn": self._events.turn, **record})

    def note_oddity(self, kind: str, example: str) -> None:
        """Something that we passed over, for whoever wonders why the agent behaved as it did."""
        self._oddities[kind] += 1
        entry = {"kind": kind, "text": head(example, 1000)}
        if len(self._examples) < MAX_EXAMPLES and entry not in self._examples:
            self._examples.append(entry)

    def nodes(self) -> list[Node]:
        return self._messages.nodes()

    def info(self) -> dict[str, Any]:
        """Our part of the trace's `info`. A key with nothing to say is absent."""
        info = {
            "acp_meta": {namespace: list(map(decode, history)) for namespace, history in self._meta.items()},
            "updates_outside_turns": list(map(decode, self._outside)),
            "ignored": self._oddities and {"counts": dict(self._oddities), "examples": self._examples},
            "stderr": str(self.stderr),
            "permissions": self._permissions,
            **self.reports,
        }
        return {key: value for key, value in info.items() if value}

    def with_stderr(self, message: str) -> str:
        ending = tail(str(self.stderr), 2000).strip()
        return f"{message}; its stderr ends:\n{ending}" if ending else message
