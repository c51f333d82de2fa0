"""Builds the conversation from ACP updates, for an agent whose model calls the gateway did not see."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...schemas.encoding import encode
from ...schemas.messages import Message, Node, ToolCall, with_images
from ..recording import SizeLimit


def chunk_text(update: dict[str, Any]) -> str | None:
    """Return the text of a message chunk or thought chunk, or None for any other update."""
    if update["sessionUpdate"] not in ("agent_message_chunk", "agent_thought_chunk"):
        return None
    return _block_text(update.get("content"))


def _block_text(block: Any) -> str | None:
    text = block.get("text") if isinstance(block, dict) and block.get("type") == "text" else None
    return text if isinstance(text, str) else None


def _tool_output(update: dict[str, Any]) -> str | None:
    items = update["content"] if isinstance(update.get("content"), list) else []
    texts = [text for item in items if isinstance(item, dict) and (text := _block_text(item.get("content")))]
    raw = update.get("rawOutput")
    return "\n".join(texts) if texts else raw if raw is None or isinstance(raw, str) else encode(raw).decode()


@dataclass
class _Tool:
    id: str
    name: str
    arguments: str = "{}"
    output: str = ""


@dataclass
class _Draft:
    """A message that is still being built from updates."""

    role: Literal["system", "user", "assistant"]
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    tools: list[_Tool] = field(default_factory=list)
    images: Sequence[str] = ()
    message_id: Any = None
    answered: bool = False
    """Whether one of its tool calls has finished. If so, the next tool call starts a new message."""


class UpdateMessages:
    def __init__(self, system_prompt: str | None, size_limit: SizeLimit) -> None:
        self._drafts = [_Draft("system", [system_prompt])] if system_prompt else []
        self._tools: dict[str, tuple[_Tool, _Draft]] = {}
        self._size_limit = size_limit

    def add_prompt(self, prompt: str, images: Sequence[str]) -> None:
        self._drafts.append(_Draft("user", [prompt], images=images))
        self._tools.clear()

    def add_update(self, update: dict[str, Any], text: str | None) -> None:
        if text is not None:
            self._add_text(update, text)
        elif update["sessionUpdate"] in ("tool_call", "tool_call_update"):
            self._add_tool(update)

    def _assistant(self, start_anew: bool) -> _Draft:
        if start_anew or self._drafts[-1].role != "assistant":
            self._size_limit.spend(512)
            self._drafts.append(_Draft("assistant"))
        return self._drafts[-1]

    def _add_text(self, update: dict[str, Any], text: str) -> None:
        self._size_limit.spend(len(text))
        last = self._drafts[-1]
        if update["sessionUpdate"] == "agent_thought_chunk":
            self._assistant(bool(last.tools)).thoughts.append(text)
            return
        message_id = update.get("messageId")
        draft = self._assistant(bool(last.tools or (last.text and message_id not in (None, last.message_id))))
        draft.message_id = message_id or draft.message_id
        draft.text.append(text)

    def _add_tool(self, update: dict[str, Any]) -> None:
        call_id = str(update.get("toolCallId"))
        if update["sessionUpdate"] == "tool_call" or call_id not in self._tools:
            tool = _Tool(call_id, str(update.get("name") or update.get("title") or update.get("kind") or "tool"))
            self._size_limit.spend(len(tool.id) + len(tool.name) + 512)
            draft = self._assistant(self._drafts[-1].answered)
            draft.tools.append(tool)
            self._tools[call_id] = tool, draft
        tool, draft = self._tools[call_id]
        before = len(tool.arguments) + len(tool.output)
        if update.get("rawInput") is not None:
            tool.arguments = encode(update["rawInput"]).decode()
        tool.output = _tool_output(update) or tool.output
        draft.answered |= update.get("status") in ("completed", "failed")
        self._size_limit.spend(len(tool.arguments) + len(tool.output) - before)

    def nodes(self) -> list[Node]:
        messages = []
        for draft in self._drafts:
            calls = [ToolCall(id=tool.id, name=tool.name, arguments=tool.arguments) for tool in draft.tools]
            text, thoughts = "".join(draft.text), "".join(draft.thoughts)
            content = with_images(text, draft.images) if text or not calls else None
            messages.append(
                Message(role=draft.role, content=content, reasoning_content=thoughts or None, tool_calls=calls or None)
            )
            messages += [Message(role="tool", tool_call_id=tool.id, content=tool.output) for tool in draft.tools]
        return [
            Node(parent=index - 1 if index else None, sampled=message.role == "assistant", message=message)
            for index, message in enumerate(messages)
        ]
