"""Stores each message once, though every request repeats the history. A rewritten history becomes a branch."""

from collections.abc import Hashable, Iterable

import msgspec

from ...schemas.encoding import encode
from ...schemas.messages import Message, Node
from ..recording import Allowance


def _canonical(arguments: str) -> Hashable:
    try:
        return msgspec.json.encode(msgspec.json.decode(arguments), order="sorted")
    except (ValueError, RecursionError):
        return arguments


def _identity(message: Message) -> Hashable:
    """Agents echo a message without its reasoning, trimmed, or with its arguments written anew."""
    content = encode(message.content) if isinstance(message.content, list) else message.content or ""
    calls = tuple((call.id, call.name, _canonical(call.arguments)) for call in message.tool_calls or [])
    return message.role, content.strip() if message.role == "assistant" else content, calls, message.tool_call_id


class MessageTree:
    def __init__(self, allowance: Allowance) -> None:
        self.nodes: list[Node] = []
        self._indexes: dict[tuple[int | None, Hashable], int] = {}
        self._allowance = allowance

    def add(self, messages: Iterable[Message], parent: int | None = None, sampled: bool = False) -> int | None:
        """Follow or extend a path, and return its last node."""
        for message in messages:
            key = (parent, _identity(message))
            if key not in self._indexes:
                self._allowance.spend(len(encode(message.model_dump())) + 512)
                self._indexes[key] = len(self.nodes)
                self.nodes.append(Node(parent=parent, message=message))
            parent = self._indexes[key]
            self.nodes[parent].sampled |= sampled
        return parent
