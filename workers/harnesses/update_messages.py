"""Builds the conversation from ACP updates, for an agent whose model calls the gateway did not see."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...schemas.messages import Message, Node, ToolCall, with_images
from ..recording import SizeLimit
from .tool_reports import ToolReport, block_text


def chunk_text(update: dict[str, Any]) -> str | None:
    """Return the text of a message chunk or thought chunk, or None for any other update."""
    if update["sessionUpdate"] not in ("agent_message_chunk", "agent_thought_chunk"):
        return None
    return block_text(update.get("content"))


@dataclass
class _Draft:
    """A message that is still being built from updates."""

    role: Literal["system", "user", "assistant"]
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    tools: list[ToolReport] = field(default_factory=list)
    images: Sequence[str] = ()
    message_id: Any = None
    answered: bool = False
    """Whether one of its tool calls has finished. If so, the next tool call starts a new message."""


class UpdateMessages:
    def __init__(self, system_prompt: str | None, earlier: Sequence[dict[str, Any]], size_limit: SizeLimit) -> None:
        self._drafts = [_Draft("system", [system_prompt])] if system_prompt else []
        self._drafts += [_Draft(message["role"], [message["content"]]) for message in earlier]
        self._given = len(self._drafts)
        self._tools: dict[str, tuple[ToolReport, _Draft]] = {}
        self._size_limit = size_limit
        self._turn = -1

    @property
    def tool_reports(self) -> list[ToolReport]:
        return [tool for draft in self._drafts for tool in draft.tools]

    def add_prompt(self, prompt: str, images: Sequence[str]) -> None:
        self._drafts.append(_Draft("user", [prompt], images=images))
        self._turn += 1
        # A later turn may use an ended call's id again, or end a call that is still running.
        self._tools = {call_id: entry for call_id, entry in self._tools.items() if not entry[0].has_ended}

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
            name = str(update.get("name") or update.get("title") or update.get("kind") or "tool")
            tool = ToolReport(call_id, name, self._turn)
            self._size_limit.spend(len(tool.id) + len(tool.name) + 512)
            draft = self._assistant(self._drafts[-1].answered)
            draft.tools.append(tool)
            self._tools[call_id] = tool, draft
        tool, draft = self._tools[call_id]
        before = tool.size
        tool.add_update(update)
        draft.answered |= tool.has_ended
        self._size_limit.spend(tool.size - before)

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
            Node(
                parent=index - 1 if index else None,
                sampled=message.role == "assistant" and index >= self._given,
                message=message,
            )
            for index, message in enumerate(messages)
        ]
