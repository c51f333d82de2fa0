"""Stores each message once, though every request repeats the history. A rewritten history becomes a branch."""

from collections.abc import Hashable, Iterable

import msgspec

from ...schemas.encoding import encode
from ...schemas.messages import Message, Node
from ..recording import SizeLimit
from .apis.neutral import arguments_object
from .history import common_length


def canonical_arguments(arguments: str) -> Hashable:
    """Return a key that is the same however a tool call's arguments are encoded, or mended if they were broken."""
    try:
        return msgspec.json.encode(arguments_object(arguments), order="sorted")
    except (ValueError, RecursionError):
        return arguments


def identity(message: Message) -> Hashable:
    """Return a key by which a message is recognised when the agent sends it back in a later request.

    The key ignores what agents change: they drop the reasoning, trim the text and encode tool arguments differently.
    """
    content = encode(message.content) if isinstance(message.content, list) else message.content or ""
    calls = tuple((call.id, call.name, canonical_arguments(call.arguments)) for call in message.tool_calls or [])
    return message.role, content.strip() if message.role == "assistant" else content, calls, message.tool_call_id


class MessageTree:
    def __init__(self, size_limit: SizeLimit) -> None:
        self.nodes: list[Node] = []
        self._indexes: dict[tuple[int | None, Hashable], int] = {}
        self._size_limit = size_limit
        self._prompt: list[Message] = []
        self._path: list[int | None] = [None]
        """The parent node of the latest prompt, followed by the node of each of its messages."""

    def add_prompt(self, messages: list[Message], parent: int | None) -> int | None:
        """Like `add`, but faster: skip the messages that this prompt shares with the start of the previous one."""
        kept = common_length(self._prompt, messages) if parent == self._path[0] else 0
        path = self._path[: kept + 1] if kept else [parent]
        for message in messages[kept:]:
            path.append(self.add([message], path[-1]))
        self._prompt, self._path = messages, path
        return path[-1]

    def add(self, messages: Iterable[Message], parent: int | None = None, sampled: bool = False) -> int | None:
        """Add the messages as a path under `parent`, reusing nodes that exist. Return the index of the last node."""
        for message in messages:
            key = (parent, identity(message))
            if key not in self._indexes:
                self._indexes[key] = self.append(Node(parent=parent, message=message))
            parent = self._indexes[key]
            self.nodes[parent].sampled |= sampled
        return parent

    def append(self, node: Node) -> int:
        """Store a node and return its index. `add` never reuses a node that was stored directly with this method."""
        self._size_limit.spend(len(encode(node.model_dump())) + 512)
        self.nodes.append(node)
        return len(self.nodes) - 1
