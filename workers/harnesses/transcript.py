"""Records what an agent sends during a session: its turns, its metadata, and any messages that were ignored."""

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
from .tool_records import tool_records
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
class _TurnDraft:
    """A turn's record, and the chunks of its reply."""

    record: Turn
    reply: list[str] = field(default_factory=list)
    message_id: Any = None
    called_tool: bool = False
    written: str = ""
    """The reply as it was last written to the record."""
    has_unwritten_text: bool = False

    def add_update(self, update: dict[str, Any], text: str | None) -> None:
        self.called_tool |= update["sessionUpdate"] == "tool_call"
        if update["sessionUpdate"] == "agent_message_chunk" and text is not None:
            # The reply is the turn's last message. A new `messageId` starts a new message. If the agent sends no ids,
            # the first non-blank text after a tool call does.
            message_id = update.get("messageId")
            begins = self.called_tool and text.strip() if message_id is None else message_id != self.message_id
            if begins:
                self.message_id, self.called_tool, self.reply = message_id, False, []
            self.reply.append(text)
            self.has_unwritten_text = True

    def write_reply(self) -> None:
        # The seat may have replaced an agent's notice with the model's answer. More of the notice must not undo that.
        if self.has_unwritten_text and self.record.reply == self.written:
            self.record.reply = self.written = "".join(self.reply)
        self.has_unwritten_text = False


class Transcript:
    """Collects what one agent says, publishes it as events, and becomes part of the seat's trace.

    A harness gets it as `SessionContext.transcript`. It records the reply with `add_text` or `add_update`, and metadata
    with `add_meta`. `HarnessSession` opens and closes the turns. The `add_` methods raise LimitExceeded past a size
    limit; the harness should let that fail the turn.
    """

    def __init__(
        self,
        events: Events,
        metadata: MetadataConfig,
        system_prompt: str | None,
        earlier_messages: Sequence[dict[str, str]] = (),
    ) -> None:
        self.stderr = Tail(STDERR_TAIL_BYTES)
        """Keeps the end of the agent's stderr for `info.stderr`. Pass it to `open_process` as `on_stderr`."""
        self.reports: dict[str, Any] = {}
        """Extra keys for the trace's `info`, such as the agent's name and version. A harness may add its own."""
        self._permissions: list[dict[str, Any]] = []
        self._events = events
        self._turns: list[Turn] = []
        self._open: _TurnDraft | None = None
        self._answered: _TurnDraft | None = None
        """The latest turn, if it is closed and the agent ended it. Late updates belong to it."""
        self._size_limit = SizeLimit("the agent's output")
        self._messages = UpdateMessages(system_prompt, earlier_messages, self._size_limit)
        # Kept as JSON, because parsed objects take many times the bytes that the limit counts.
        self._meta: dict[str, list[bytes]] = {}
        self._meta_size_limit = SizeLimit("metadata", metadata.max_bytes, "raise harness.metadata.max_bytes")
        self._outside: list[bytes] = []
        self._oddities: Counter[str] = Counter()
        self._examples: list[dict[str, str]] = []

    @property
    def turns(self) -> list[Turn]:
        """The turns so far, including the open one. A `reply` is set when its turn closes, and late text extends it."""
        if self._answered:
            self._answered.write_reply()
        return self._turns

    def open_turn(self, prompt: str, images: Sequence[str] = ()) -> None:
        self._events.turn = len(self.turns)
        self._open, self._answered = _TurnDraft(Turn(prompt=prompt)), None
        self._turns.append(self._open.record)
        self._messages.add_prompt(prompt, images)
        self._events.emit("turn.started", {"prompt": prompt})

    def close_turn(self, stop_reason: str | None) -> None:
        """Close the open turn and set its reply. Does nothing if no turn is open."""
        if turn := self._open:
            # What an agent says after it was cancelled is past its budget, so it is not judged.
            self._open, self._answered = None, None if stop_reason in (None, "cancelled") else turn
            turn.record.stop_reason = stop_reason
            turn.write_reply()
            self._events.emit("turn.ended", {"stop_reason": stop_reason, "reply": turn.record.reply})
            self._events.turn = None

    def add_update(self, update: dict[str, Any]) -> None:
        """Record the `update` object of an ACP `session/update`. Raises LimitExceeded.

        An update that arrives while no turn is open goes to `info.updates_outside_turns`. Its text or tool call is
        also added to the turn before it, if the agent ended that turn.
        """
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
        if turn := self._open or self._answered:
            self._messages.add_update(update, text)
            turn.add_update(update, text)

    def add_text(self, text: str) -> None:
        """Append text to the reply, for a harness whose agent sends no ACP updates. Raises LimitExceeded."""
        self.add_update({"sessionUpdate": "agent_message_chunk", "content": text_part(text)})

    def add_meta(self, namespace: str, value: Any) -> None:
        """Append a value to `info.acp_meta[namespace]`, and publish it as an event. Raises LimitExceeded."""
        encoded = encode(value)
        self._meta_size_limit.spend(len(namespace) + len(encoded))
        history = self._meta.setdefault(namespace, [])
        if self._open:
            self._open.record.meta.setdefault(namespace, []).append(len(history))
        self._events.emit("meta", {"namespace": namespace, "index": len(history), "value": value})
        history.append(encoded)

    def last_meta(self, namespace: str) -> Any:
        """Return the latest metadata value in the namespace, or None if there is none."""
        return decode(self._meta[namespace][-1]) if namespace in self._meta else None

    def add_permission(self, record: dict[str, Any]) -> None:
        """Append a permission decision to `info.permissions`. Raises LimitExceeded."""
        self._size_limit.spend(len(encode(record)) + 512)
        self._permissions.append({"turn": self._events.turn, **record})

    def note_oddity(self, kind: str, example: str) -> None:
        """Count something unexpected that the harness ignored, and keep an example, in `info.ignored`."""
        self._oddities[kind] += 1
        entry = {"kind": kind, "text": head(example, 1000)}
        if len(self._examples) < MAX_EXAMPLES and entry not in self._examples:
            self._examples.append(entry)

    def nodes(self) -> list[Node]:
        """Return the conversation as built from the updates. The trace uses it if the gateway saw no model call."""
        return self._messages.nodes()

    def info(self, nodes: Sequence[Node] = ()) -> dict[str, Any]:
        """Return the keys that the transcript adds to the trace's `info`. Empty values are left out.

        Pass the trace's `nodes`, so that `tool_calls` points to them and does not repeat what they hold.
        """
        info = {
            "acp_meta": {namespace: list(map(decode, history)) for namespace, history in self._meta.items()},
            "updates_outside_turns": list(map(decode, self._outside)),
            "ignored": self._oddities and {"counts": dict(self._oddities), "examples": self._examples},
            "stderr": str(self.stderr),
            "permissions": self._permissions,
            "tool_calls": tool_records(self._messages.tool_reports, nodes),
            **self.reports,
        }
        return {key: value for key, value in info.items() if value}

    def with_stderr(self, message: str) -> str:
        """Return an error message with the end of the agent's stderr appended, if there is any."""
        ending = tail(str(self.stderr), 2000).strip()
        return f"{message}; its stderr ends:\n{ending}" if ending else message
