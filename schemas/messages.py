"""The conversation: a tree of messages, and the model calls that produced them."""

from collections.abc import Sequence
from operator import not_
from typing import Any, Literal

from pydantic import Field

from ..configs.base import Omitted
from .record import Record


class Span(Record):
    """A start and an end, as Unix times. Both are 0 for a phase that did not happen."""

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


class Diff(Record):
    """A change to one file, as the agent reported it."""

    path: str
    old_text: Omitted[str] = None
    new_text: Omitted[str] = None
    new_text_argument: Omitted[str] = None
    """The argument of the model's call that holds the new text. It replaces a long `new_text`."""
    line: Omitted[int] = None
    """The line, from 1, at which both texts start, if they were cut down to the lines around the change."""


class ToolCallReport(Record):
    """An item of `info.tool_calls`: what the agent last reported about a tool call over ACP."""

    turn: int
    tool_call_id: str
    node: Omitted[int] = None
    position: Omitted[int] = None
    """With `node`, the model's call, if it was found: `nodes[node].message.tool_calls[position]`."""
    title: Omitted[str] = None
    kind: Omitted[str] = None
    status: Omitted[str] = None
    diffs: Omitted[list[Diff]] = None
    arguments: Omitted[Any] = None
    """The input, if the model's call was not found."""
    output: Omitted[Any] = None
    """The result, as text or as the agent's own JSON value, unless a tool message in the nodes holds it."""


class Message(Record):
    role: Literal["system", "user", "assistant", "tool"]
    content: Omitted[str | list[dict[str, Any]]] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ToolCall]] = None
    tool_call_id: Omitted[str] = None


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def with_images(text: str, urls: Sequence[str]) -> str | list[dict[str, Any]]:
    """Return a message's content: the plain text, or a list of parts if there are images."""
    return [text_part(text), *map(image_part, urls)] if urls else text


class RoutedExperts(Record):
    """The experts of a mixture-of-experts model that each token went through, as an array with a row for a token."""

    dtype: str
    """As NumPy writes it, such as "<i4"."""
    shape: list[int]
    """Rows, layers and experts from vLLM. SGLang gives the last two as one."""
    data: str
    """The array's bytes in C order, compressed with zlib and then encoded as base64."""


class Node(Record):
    parent: Omitted[int] = None
    sampled: bool = False
    """Whether the model wrote the message."""
    message: Message
    token_ids: list[int] = Field(default_factory=list, exclude_if=not_)
    """The tokens that this node adds to its path: the prompt tokens that are new, then the tokens that were sampled."""
    mask: list[bool] = Field(default_factory=list, exclude_if=not_)
    """For each of `token_ids`, whether the model sampled it."""
    logprobs: list[float] = Field(default_factory=list, exclude_if=not_)
    """One log probability for each sampled token."""
    experts: Omitted[RoutedExperts] = None
    """The rows of the tokens that this call fed to the model first. The last token of a path is never fed."""


class WeightVersion(Record):
    """The server's name for the model weights that produced a call's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


class Usage(Record):
    prompt_tokens: int
    """Input tokens, not counting cached ones."""
    completion_tokens: int
    cached_input_tokens: Omitted[int] = None
    reasoning_tokens: Omitted[int] = None

    @property
    def input_tokens(self) -> int:
        return self.prompt_tokens + (self.cached_input_tokens or 0)


class ModelCall(Record):
    node: Omitted[int] = None
    turn: Omitted[int] = None
    """The turn, from 0, that was open when the agent made the call."""
    model: Omitted[str] = None
    endpoint: Omitted[str] = None
    """The path of the API in which the provider got the call."""
    translated_from: Omitted[str] = None
    """The path of the API in which the agent made the call, if that is another."""
    left_out: Omitted[list[str]] = None
    """The names of what the agent sent and the provider did not get as it was."""
    finish_reason: Omitted[Literal["stop", "length", "tool_calls"]] = None
    raw_finish_reason: Omitted[str] = None
    """The finish reason in the provider's own words."""
    usage: Omitted[Usage] = None
    cost: Omitted[float] = None
    """In dollars. It is left out if the price is not known."""
    replayed: Omitted[bool] = None
    """True if an earlier attempt paid for the answer, and this one got it from the journal."""
    weight_versions: Omitted[list[WeightVersion]] = None
    policy_version: Omitted[int] = None
    """The version that the trainer's `unpause` had last named when the call was sent."""
    later_policy_version: Omitted[int] = None
    """A version that it named while the call was in flight."""
    sampling: Omitted[dict[str, Any]] = None
    """In training, the sampling parameters that the server got. For any other, it used its own default."""
    split_reason: Omitted[str] = None
    """In training, why the call began another sample and did not extend one."""
    time: Span = Field(default_factory=Span)
    error: Omitted[Error] = None
