"""The interface that each model API implements, so that the gateway can forward and record its calls."""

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
"""The exceptions that are raised when code reads JSON of the wrong shape."""
ROLES = {"developer": "system", "function": "tool"}
_REQUEST_AT_FAULT = re.compile(r"invalid_|insufficient_quota|request_too_large|_policy")


def as_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON. This keeps content that a trace has no field for."""
    return value if isinstance(value, str) else encode(value).decode()


def joined(parts: list[Json]) -> str | list[Json]:
    """Join the parts into one string if all are text.

    Clients send the same text sometimes as a string and sometimes as parts, and both must map to the same node.
    """
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts


def assistant(text: Iterable[str], reasoning: Iterable[str], calls: list[ToolCall]) -> Message:
    return Message(
        role="assistant",
        content="".join(text) or (None if calls else ""),
        reasoning_content="".join(reasoning) or None,
        tool_calls=calls or None,
    )


def openai_usage(raw: Json, read: str, written: str) -> Usage:
    """Parse the usage of either OpenAI API. `read` and `written` are its keys for input and output tokens."""
    cached = (raw.get(f"{read}_details") or {}).get("cached_tokens") or 0
    reasoning = (raw.get(f"{written}_details") or {}).get("reasoning_tokens") or 0
    prompt, output = raw.get(read) or 0, raw.get(written) or 0
    # OpenAI includes reasoning in the output tokens. Some providers count it separately, which their numbers show.
    if reasoning > output or raw.get("total_tokens") == prompt + output + reasoning:
        output += reasoning
    return Usage(
        prompt_tokens=prompt - cached,
        completion_tokens=output,
        cached_input_tokens=cached or None,
        reasoning_tokens=reasoning or None,
    )


def tool_record(tool: Json) -> Json:
    """Return the trace's record of an offered tool. A provider's built-in tool may have no name, so use its type."""
    fields = {key: value for key, value in tool.items() if value is not None and key != "type"}
    return {"type": "function", **fields, "name": str(tool.get("name") or tool["type"])}


def failure_in(error: Any) -> Failure:
    """Return the Failure for an error that arrived inside a response with the status 200."""
    code, kind = (error.get("code"), error.get("type")) if isinstance(error, dict) else (None, None)
    guessed = 400 if _REQUEST_AT_FAULT.search(f"{code} {kind}") else 502
    return classify(code if isinstance(code, int) and 400 <= code < 600 else guessed, as_text({"error": error}))


class Answer(ABC):
    """The model's answer to one call, built from the whole body or from the events of a stream."""

    what: ClassVar[str]
    """What a valid answer is called in error messages, such as "a chat completion"."""
    endings: ClassVar[Mapping[str, FinishReason | None]]
    """The finish reasons that are known to be the model's own, in lower case, each with its name in a trace.

    A trace has no name for a refusal. Providers have many words for an outage, so any reason not listed is a failure.
    """

    def __init__(self, request: Json) -> None:
        self.id: str | None = None
        """The answer's id, if the API lets a later request name it instead of repeating the history."""
        self.usage: Usage | None = None
        self.raw_finish_reason: str | None = None
        self.has_content = False
        self.is_over = False
        """Whether the stream's final event has arrived."""
        self.last_event_was_empty = False
        """A ping or an empty delta shows that the connection is open, but not that the model is working."""

    def add_event(self, data: bytes) -> bool:
        """Add one event of a stream, and return whether to forward it to the agent.

        Raises a Failure if the event is an error, is malformed, or ends the answer in a way that is not the model's.
        """
        self.last_event_was_empty = len(data) < 20 and b'"ping"' in data
        try:
            forward = data == b"[DONE]" or self._add_event(decode(data)) is not False
        except MALFORMED:
            raise self._malformed(data) from None
        if self.raw_finish_reason or self.is_over:
            self.check_ending()
        return forward

    def add_body(self, data: bytes) -> None:
        try:
            self._add_body(decode(data))
        except MALFORMED:
            raise self._malformed(data) from None
        self.check_ending()

    def check_ending(self) -> None:
        """Raise ProviderUnavailable if the provider, and not the model, ended the answer.

        A reply or a tool call with no finish reason passes, because some servers never send a reason.
        """
        reason = self.raw_finish_reason
        if reason and self._ending not in self.endings:
            raise ProviderUnavailable(f"the provider broke off its answer (finish reason {reason[:100]!r})")
        wrote_nothing = self.finish_reason() == "stop" and self.usage and not self.usage.completion_tokens
        if wrote_nothing or not reason:
            said = self.message()
            if not said.content and not said.tool_calls:
                lacking = "tokens" if reason else "finish reason"
                raise ProviderUnavailable(f"the provider's answer has no text, no tool call and no {lacking}")

    def finish_reason(self) -> FinishReason | None:
        return self.endings.get(self._ending)

    @property
    def _ending(self) -> str:
        """The finish reason as a key of `endings`. Gemini adds a detail, as in "content_filter: RECITATION"."""
        return (self.raw_finish_reason or "").partition(":")[0].lower()

    def _malformed(self, data: bytes) -> Failure:
        return ProviderUnavailable(f"the provider's answer is not {self.what}: {data[:500].decode(errors='replace')}")

    @abstractmethod
    def _add_event(self, event: Json) -> bool | None:
        """Add a parsed event. Return False to keep it from the agent."""

    @abstractmethod
    def _add_body(self, body: Json) -> None: ...

    @abstractmethod
    def message(self) -> Message: ...


class Api(ABC):
    """One model API: how to parse its requests, apply the seat's sampling, and write its answers."""

    name: ClassVar[str]
    path: ClassVar[str]
    """The API's path, relative to the endpoint's base URL."""
    answer_type: ClassVar[type[Answer]]

    def read_prompt(self, request: Json) -> list[Message]:
        """Return the request's messages. Raises one of MALFORMED, as `split_prompt` and `read_piece` do."""
        return [message for piece in self.split_prompt(request) for message in self.read_piece(piece)]

    @abstractmethod
    def split_prompt(self, request: Json) -> list[Any]:
        """Split the request's prompt into pieces that `read_piece` can parse independently of each other."""

    @abstractmethod
    def read_piece(self, piece: Any) -> list[Message]: ...

    @abstractmethod
    def read_tools(self, request: Json) -> list[Json]: ...

    @abstractmethod
    def with_sampling(self, request: Json, sampling: Json) -> Json:
        """Return the request with the seat's sampling applied. `sampling` uses the keys of chat completions."""

    def upstream_headers(self, given: Mapping[str, str], key: str | None) -> dict[str, str]:
        """Return the extra headers to send to the provider, given the agent's headers and the provider's key."""
        return {}

    def write_answer(self, request: Json, said: Message, usage: Usage) -> tuple[str, bytes]:
        """Return the content type and body of a response with the message `said`, streamed if the request asks."""
        whole, events = self._write(request["model"], said, usage)
        if request.get("stream"):
            return "text/event-stream", self._write_stream(events)
        return "application/json", encode(whole)

    @abstractmethod
    def _write(self, model: str, said: Message, usage: Usage) -> tuple[Json, Iterator[Json]]:
        """Return the message in both forms: as a whole body, and as the events of a stream."""

    def _write_stream(self, events: Iterable[Json]) -> bytes:
        return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), encode(event)) for event in events)
