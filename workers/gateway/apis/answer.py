"""Reads a provider's answer, and decides whether the model itself ended it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from ....pipeline.prices import CacheWrites
from ....schemas.encoding import decode, dig, parse_object
from ....schemas.messages import Message, ToolCall, Usage
from ...failures import Failure, ProviderUnavailable
from ..errors import classify
from .neutral import MALFORMED, Ending, Json, as_text, assistant

_REQUEST_AT_FAULT = re.compile(r"invalid_|insufficient_quota|request_too_large|_policy|context_length|BadRequest")
_SPECIAL_TOKENS = 2
"""An empty answer's total may count this many tokens, such as the one that ends it, which are not reasoning."""
_MOST_TOKENS = 10**9
_FULL_CONTEXT = ("model_length", "model_context_window_exceeded")


def count_in(table: Any, *path: str) -> int:
    """Return a count of tokens, or 0 if it is missing or no number. An odd count must not fail a good answer."""
    try:
        return min(max(0, int(float(dig(table, *path)))), _MOST_TOKENS)
    except (TypeError, ValueError, OverflowError):
        return 0


def openai_usage(raw: Json, read: str, written: str) -> Usage:
    """Parse the usage of either OpenAI API. `read` and `written` are its keys for input and output tokens."""
    prompt, output = count_in(raw, read), count_in(raw, written)
    cached = count_in(raw, f"{read}_details", "cached_tokens") or count_in(raw, "prompt_cache_hit_tokens")
    cached = cached or count_in(raw, "cache_read_input_tokens")
    reasoning = count_in(raw, f"{written}_details", "reasoning_tokens") or count_in(raw, "reasoning_tokens")
    # OpenAI includes cached tokens in the input, and reasoning in the output. Some providers count them separately,
    # which their total shows, and Gemini counts reasoning only in the total.
    surplus = max(0, count_in(raw, "total_tokens") - prompt - output) if prompt else 0
    in_cache = cached + count_in(raw, "cache_creation_input_tokens")
    if cached > prompt or (in_cache and surplus == in_cache):
        prompt, surplus = prompt + in_cache, 0
    reasoning = reasoning or (surplus if output or surplus > _SPECIAL_TOKENS else 0)
    if reasoning > output or reasoning == surplus:
        output += reasoning
    return Usage(
        prompt_tokens=prompt - cached,
        completion_tokens=output,
        cached_input_tokens=cached or None,
        reasoning_tokens=reasoning or None,
    )


def _reported_cost(usage: Json) -> float | None:
    """Return the dollars in a usage, as OpenRouter gives them. With the user's own key, `cost` is only its fee."""
    parts = [dig(usage, "cost")]
    parts += [dig(usage, "cost_details", "upstream_inference_cost")] if dig(usage, "is_byok") else []
    return sum(parts) if all(type(it) in (int, float) and 0 <= it < math.inf for it in parts) else None


def failure_in(error: Any) -> Failure:
    """Return the Failure for an error that arrived inside a response with the status 200."""
    code, kind = dig(error, "code"), dig(error, "type")
    guessed = 400 if _REQUEST_AT_FAULT.search(f"{code} {kind}") else 502
    return classify(code if isinstance(code, int) and 400 <= code < 600 else guessed, as_text({"error": error}))


class StreamedCall:
    """A tool call whose arguments may still be arriving."""

    def __init__(self, call_id: str = "", name: str = "", arguments: str = "") -> None:
        self.id, self.name, self.pieces = call_id, name, [arguments] if arguments else []

    @property
    def is_whole(self) -> bool:
        """Whether the arguments so far form a JSON object. Some servers send "{}" ahead of the real arguments."""
        last = next((piece for piece in reversed(self.pieces) if piece.strip()), "")
        return bool(self.name and last.rstrip().endswith("}") and parse_object("".join(self.pieces)))

    def record(self) -> ToolCall:
        return ToolCall(id=self.id, name=self.name, arguments="".join(self.pieces))


class Answer(ABC):
    """The model's answer to one call, built from the whole body or from the events of a stream."""

    what: ClassVar[str]
    """What a valid answer is called in error messages, such as "a chat completion"."""
    endings: ClassVar[Mapping[str, Ending]]
    """The finish reasons that are known to be the model's own, in lower case.

    Providers have many words for an outage, so any reason that is not listed is a failure.
    """

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[StreamedCall] = []
        self.has_started_a_call = False
        """Whether arguments have arrived for a tool call that is not yet in `calls`."""
        self.has_pictures = False
        self.is_refusal = False
        """OpenAI marks a refusal in the content, and gives it the finish reason of any other reply."""
        self.id: str | None = None
        """The answer's id, if the API lets a later request name it instead of repeating the history."""
        self.usage: Usage | None = None
        self.cache_writes = CacheWrites()
        self.reported_cost: float | None = None
        self.cost: float | None = None
        """In dollars. It is set when the request has ended, if the price is known."""
        self.raw_finish_reason: str | None = None
        self.body: Any = None
        """The parsed body, unless the answer was streamed. It is kept because a body with token ids is large."""
        self.was_accepted = False
        """Whether the provider has begun a response with the status 200."""
        self.is_over = False
        """Whether the whole body, or the stream's final event, has arrived."""
        self.last_event_was_empty = False
        """A ping or an event that adds nothing shows that the connection is open, but not that the model is working."""

    @property
    def has_content(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.has_started_a_call)

    def add_event(self, data: bytes, is_error: bool = False) -> bool:
        """Add one event of a stream, and return False if it holds only the usage, which an agent may not expect.

        Raises a Failure if the event is an error, is malformed, or ends the answer in a way that is not the model's.
        """
        self.last_event_was_empty = True
        try:
            event = None if data == b"[DONE]" else decode(data)
            if is_error:
                raise failure_in(dig(event, "error") or event)
            forward = event is None or self._add_event(event) is not False
        except MALFORMED:
            raise self._malformed(data) from None
        if self.raw_finish_reason and not self.ending:
            raise self._broken_off()
        if self.is_over:
            self._check_ending()
        return forward

    def add_body(self, data: bytes) -> None:
        try:
            self.body = decode(data)
            self._add_body(self.body)
        except MALFORMED:
            raise self._malformed(data) from None
        self.is_over = True
        self._check_ending()

    def end_stream(self) -> None:
        """Note that no more events will come. Raises ProviderUnavailable unless the model ended the answer."""
        if not self.is_over and not self.raw_finish_reason:
            raise ProviderUnavailable("the provider's stream ended before the answer did")
        self._check_ending()

    def _check_ending(self) -> None:
        """Raise ProviderUnavailable if the provider, and not the model, ended the answer.

        A reply or a tool call with no finish reason passes here. `Exchange` finds out if its server ever gives one.
        """
        reason = self.raw_finish_reason
        if reason and not self.ending:
            raise self._broken_off()
        lost_a_call = self.has_started_a_call or (self.endings.get(self._reason) == "tool_calls" and not self.calls)
        if lost_a_call and self.ending in ("stop", "tool_calls"):
            raise ProviderUnavailable("the provider's answer lacks a tool call that the model made")
        if self.calls or any(map(str.strip, self.text)) or self.ending == "refusal" or self._reason in _FULL_CONTEXT:
            return
        # A model may choose to say nothing, but that still takes a token.
        has_tokens = self.usage.completion_tokens if self.usage else self.has_content
        if not reason or not has_tokens:
            lacking = "tokens" if reason else "finish reason"
            raise ProviderUnavailable(f"the provider's answer has no text, no tool call and no {lacking}")

    def _broken_off(self) -> Failure:
        reason = f"{self.raw_finish_reason!r:.100}"
        failure = ProviderUnavailable(f"the provider broke off its answer (finish reason {reason})")
        failure.aborted_by = "server" if self._reason == "abort" else None
        return failure

    @property
    def _reason(self) -> str:
        """The finish reason as a key of `endings`. Gemini adds a detail, as in "content_filter: RECITATION"."""
        return (self.raw_finish_reason or "").partition(":")[0].lower()

    @property
    def ending(self) -> Ending | None:
        """How the model ended the answer, or None if the finish reason is missing or unknown."""
        ending = self.endings.get(self._reason)
        if ending not in ("stop", "tool_calls"):
            return ending
        # Several servers say "stop" after a tool call.
        return "tool_calls" if self.calls else "refusal" if self.is_refusal else "stop"

    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        """Return the ending as a trace names it. A trace has no name for a refusal or a pause."""
        return None if (ending := self.ending) in ("refusal", "pause") else ending

    def message(self) -> Message:
        return assistant(self.text, self.reasoning, [call.record() for call in self.calls])

    def _set_usage(self, usage: Usage, raw: Json) -> None:
        """Take the usage, and from the provider's own form of it, what else decides the cost."""
        self.usage, self.reported_cost = usage, _reported_cost(raw)
        written = count_in(raw, "cache_creation_input_tokens") or max(
            count_in(raw, f"{name}_tokens_details", "cache_write_tokens") for name in ("prompt", "input")
        )
        self.cache_writes = CacheWrites(written, count_in(raw, "cache_creation", "ephemeral_1h_input_tokens"))

    def _add_text(self, pieces: list[str], text: Any) -> None:
        if text:
            pieces.append(as_text(text))
            self.last_event_was_empty = False

    def _malformed(self, data: bytes) -> Failure:
        return ProviderUnavailable(f"the provider's answer is not {self.what}: {data[:500].decode(errors='replace')}")

    @abstractmethod
    def _add_event(self, event: Json) -> bool | None:
        """Add a parsed event. Return False if it holds only the usage."""

    @abstractmethod
    def _add_body(self, body: Json) -> None: ...

    @abstractmethod
    def opaque(self) -> Any:
        """Return what the provider wants back with this answer, such as signed reasoning, or None."""
