"""The conversation: a tree of messages, and the model calls that produced them."""

from typing import Any, Literal

from pydantic import Field

from ..configs.base import Omitted
from .record import Record


class Span(Record):
    """Unix times; zeros for a phase that did not happen."""

    start: float = 0.0
    end: float = 0.0

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)


class Error(Record):
    type: str
    message: str
    stage: Omitted[Literal["session", "scoring"]] = None
    attempt: Omitted[int] = None
    status_code: Omitted[int] = None
    traceback: Omitted[str] = None


class ToolCall(Record):
    id: str
    name: str
    arguments: str


class Message(Record):
    role: Literal["system", "user", "assistant", "tool"]
    content: Omitted[str | list[dict[str, Any]]] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ToolCall]] = None
    tool_call_id: Omitted[str] = None


class Node(Record):
    parent: Omitted[int] = None
    sampled: bool = False
    """Whether the model wrote the message."""
    message: Message


class Usage(Record):
    prompt_tokens: int
    """Without the cached ones."""
    completion_tokens: int
    cached_input_tokens: Omitted[int] = None
    reasoning_tokens: Omitted[int] = None

    @property
    def input_tokens(self) -> int:
        return self.prompt_tokens + (self.cached_input_tokens or 0)


class ModelCall(Record):
    node: Omitted[int] = None
    model: Omitted[str] = None
    endpoint: Omitted[str] = None
    finish_reason: Omitted[Literal["stop", "length", "tool_calls"]] = None
    usage: Omitted[Usage] = None
    time: Span = Field(default_factory=Span)
    error: Omitted[Error] = None
