"""What the gateway must know of a model API to pass its calls on and to record them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from ....schemas.encoding import decode, encode
from ....schemas.messages import Message, ToolCall, Usage
from ...failures import Failure, ProviderUnavailable
from ..provider import classify

Json = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of the wrong shape raises."""
ROLES = {"developer": "system", "function": "tool"}
_REQUEST_AT_FAULT = re.compile(r"invalid_|insufficient_quota|request_too_large|_policy")


def as_text(value: Any) -> str:
    """What a trace has no form for is kept as its JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def joined(parts: list[Json]) -> str | list[Json]:
    """Clients send the same text now as a string and now as parts, and it must stay one node."""
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def assistant(text: Iterable[str], reasoning: Iterable[str], calls: list[ToolCall]) -> Message:
    return Message(
        role="assistant",
        content="".join(text) or (None if calls else ""),
        reasoning_content="".join(reasoning) or None,
        tool_calls=calls or None,
    )


def openai_usage(raw: Json, read: str, written: str) -> Usage:
    """OpenAI's two APIs count alike, under other names."""
    cached = (raw.get(f"{read}_details") or {}).get("cached_tokens") or 0
    return Usage(
        prompt_tokens=(raw.get(read) or 0) - cached,
        completion_tokens=raw.get(written) or 0,
        cached_input_tokens=cached or None,
        reasoning_tokens=(raw.get(f"{written}_details") or {}).get("reasoning_tokens") or None,
    )


def tool_record(tool: Json) -> Json:
    """A tool that was offered. One that the provider runs may have only a type for a name."""
    fields = {key: value for key, value in tool.items() if value is not None and key != "type"}
    return {"type": "function", **fields, "name": str(tool.get("name") or tool["type"])}


def failure_in(error: Any) -> Failure:
    """An error that came inside a successful response."""
    code, kind = (error.get("code"), error.get("type")) if isinstance(error, dict) else (None, None)
    guessed = 400 if _REQUEST_AT_FAULT.search(f"{code} {kind}") else 502
    return classify(code if isinstance(code, int) and 400 <= code < 600 else guessed, as_text({"error": error}))


class Answer(ABC):
    """What the model said in one call, from the whole body or from the stream's events."""

    what: ClassVar[str]

    def __init__(self, request: Json) -> None:
        self.id: str | None = None
        """Set where a later request may name this answer instead of repeating the history."""
        self.usage: Usage | None = None
        self.raw_finish_reason: str | None = None
        self.has_content = False
        self.is_over = False
        """The event that ends the stream has come."""

    def add_event(self, data: bytes) -> bool:
        """Returns whether the agent should get the event. Raises a Failure for an error, and for nonsense."""
        try:
            return data == b"[DONE]" or self._add_event(decode(data)) is not False
        except MALFORMED:
            raise self._nonsense(data) from None

    def add_body(self, data: bytes) -> None:
        try:
            self._add_body(decode(data))
        except MALFORMED:
            raise self._nonsense(data) from None

    def _nonsense(self, data: bytes) -> Failure:
        return ProviderUnavailable(f"the provider's answer is not {self.what}: {data[:500].decode(errors='replace')}")

    @abstractmethod
    def _add_event(self, event: Json) -> bool | None: ...

    @abstractmethod
    def _add_body(self, body: Json) -> None: ...

    @abstractmethod
    def message(self) -> Message: ...

    @abstractmethod
    def finish_reason(self) -> FinishReason | None: ...


class Api(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    """Under the endpoint's base URL."""
    answer_type: ClassVar[type[Answer]]

    def read_prompt(self, request: Json) -> list[Message]:
        """Raises one of MALFORMED, as its two steps do."""
        return [message for piece in self.split_prompt(request) for message in self.read_piece(piece)]

    @abstractmethod
    def split_prompt(self, request: Json) -> list[Any]:
        """Into pieces that can each be read alone."""

    @abstractmethod
    def read_piece(self, piece: Any) -> list[Message]: ...

    @abstractmethod
    def read_tools(self, request: Json) -> list[Json]: ...

    @abstractmethod
    def with_sampling(self, request: Json, sampling: Json) -> Json:
        """The request under the seat's sampling, which is given in the words of chat completions."""

    def upstream_headers(self, given: Mapping[str, str], key: str | None) -> dict[str, str]:
        return {}

    def write_answer(self, request: Json, said: Message, usage: Usage) -> tuple[str, bytes]:
        """The content type and the body of a response that carries the message, as a stream if the request asks."""
        whole, events = self._write(request["model"], said, usage)
        if request.get("stream"):
            return "text/event-stream", self._write_stream(events)
        return "application/json", encode(whole)

    @abstractmethod
    def _write(self, model: str, said: Message, usage: Usage) -> tuple[Json, Iterator[Json]]:
        """The message as a whole body, and as the events of a stream."""

    def _write_stream(self, events: Iterable[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)) for event in events)
