"""One rollout's way to its model, and the record of its calls."""

import asyncio
import contextlib
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...configs.agent import AgentConfig
from ...schemas.encoding import encode
from ...schemas.messages import ModelCall, Span
from ..failures import ContextExceeded, Failure, LimitExceeded, ProviderRejected, ProviderUnavailable, as_error
from ..recording import Allowance, Events
from ..redaction import MIN_SECRET_CHARACTERS, REDACTED
from .chat import Completion, read_message, read_tools
from .provider import Provider
from .tree import MessageTree

CHAT_PATH = "/chat/completions"
FLOWING_SECONDS = 2
_ABOUT_MAX_TOKENS = re.compile(r"max_(completion_)?tokens|in the completion")


class Call:
    """A call under way."""

    def __init__(self, parent: int | None) -> None:
        self.parent = parent
        self.started = self.last_heard = time.time()
        self.completion = Completion()
        self.handler = asyncio.current_task()
        self.ended = False
        self.setback: Failure | None = None
        """The failure that we are backing off from."""

    def set_back(self, failure: Failure) -> None:
        self.setback = failure


class Route:
    def __init__(self, origin: str, agent: AgentConfig, provider: Provider, events: Events) -> None:
        self.secret = f"rs-{secrets.token_hex(24)}"
        self.model = agent.model or ""
        self.provider = provider
        self.calls: list[ModelCall] = []
        self.tools: dict[str, dict[str, Any]] = {}
        self.failure: Failure | None = None
        """Why the last call failed. Agents often say `end_turn` regardless, so this decides."""
        self.spent_budget: str | None = None
        """The config's key for the budget that made us refuse a call."""
        self._origin = origin
        self._agent = agent
        self._events = events
        self._allowance = Allowance("the conversation with the model")
        self.tree = MessageTree(self._allowance)
        self._used: Counter[str] = Counter()
        self._under_way: set[Call] = set()
        self._failed_at = self._backoff_seconds = 0.0

    def environment(self) -> dict[str, str]:
        addresses = {"OPENAI": f"{self._origin}/v1", "ANTHROPIC": self._origin}
        return {
            f"{vendor}_{name}": value
            for vendor, address in addresses.items()
            for name, value in (("BASE_URL", address), ("API_KEY", self.secret), ("MODEL", self.model))
        }

    def check_budget(self) -> str | None:
        """The budget that allows no further call, if any."""
        for budget, used in self._used.items():
            if (cap := getattr(self._agent, budget)) and used >= cap:
                self.spent_budget = budget
        return self.spent_budget

    def upstream_body(self, request: dict[str, Any]) -> bytes:
        """The agent's request under the seat's model and sampling."""
        sampling = self._agent.sampling.model_dump()
        body: dict[str, Any] = request | sampling | {"model": self.model}
        # One limit has two names, and providers refuse a request with both.
        if "max_completion_tokens" in sampling:
            body.pop("max_tokens", None)
        elif "max_tokens" in sampling and "max_completion_tokens" in request:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if body.get("stream"):
            body["stream_options"] = (request.get("stream_options") or {}) | {"include_usage": True}
        return encode(body)

    def begin(self, request: dict[str, Any]) -> Call:
        """Raises one of MALFORMED for a request that is not a chat completion."""
        messages = [read_message(message) for message in request["messages"]]
        with self._within_allowance():
            for tool in read_tools(request):
                if tool["name"] not in self.tools:
                    self._allowance.spend(len(encode(tool)))
                    self.tools[tool["name"]] = tool
            call = Call(self.tree.add(messages))
        self._under_way.add(call)
        return call

    def answered(self, call: Call) -> None:
        """The provider has begun a successful response."""
        if call.setback:
            call.setback = None
            self._backoff_seconds += time.time() - call.started

    def end(self, call: Call, failure: Failure | None = None) -> None:
        """Record the call, once."""
        if call.ended:
            return
        call.ended = True
        self._under_way.remove(call)
        completion = call.completion
        record = ModelCall(
            model=self.model,
            endpoint=CHAT_PATH,
            usage=completion.usage,
            time=Span(start=call.started, end=time.time()),
            error=failure and as_error(failure),
        )
        self.calls.append(record)
        # Only a call made after a failure mends it; one that ran beside it, such as for a title, does not.
        if failure or call.started >= self._failed_at:
            self.set_failure(self._blame_config(failure))
        with contextlib.suppress(LimitExceeded), self._within_allowance():
            self._allowance.spend(1024 + len(str(failure)))
            if not failure:
                record.node = self.tree.add([completion.message()], call.parent, sampled=True)
                record.finish_reason = completion.finish_reason
                self._used["max_turns"] += 1
        if usage := completion.usage:
            self._used["max_input_tokens"] += usage.input_tokens
            self._used["max_output_tokens"] += usage.completion_tokens
            self._used["max_total_tokens"] += usage.input_tokens + usage.completion_tokens
        self._events.emit("model.call", record.model_dump())

    def set_failure(self, failure: Failure | None) -> None:
        # A later call may succeed, but it cannot bring back what we could not record.
        if not isinstance(self.failure, LimitExceeded):
            self.failure = failure
        if failure:
            self._failed_at = time.time()

    def _blame_config(self, failure: Failure | None) -> Failure | None:
        """A first call with no room for its `max_tokens` is not an agent that used up its context."""
        unanswered = not self._used["max_turns"]
        if isinstance(failure, ContextExceeded) and unanswered and _ABOUT_MAX_TOKENS.search(failure.body):
            return ProviderRejected(f"{failure} (lower sampling.max_tokens)", failure.status_code)
        return failure

    def without_key(self, data: bytes) -> bytes:
        key = self.provider.secret or ""
        return data.replace(key.encode(), REDACTED.encode()) if len(key) >= MIN_SECRET_CHARACTERS else data

    def abandon(self, call: Call) -> None:
        """The agent hung up. That was its own choice only if the model's answer was flowing, or whole."""
        quiet = time.time() - call.last_heard
        flowing = call.completion.raw_finish_reason or (call.completion.has_content and quiet < FLOWING_SECONDS)
        silence = ProviderUnavailable(f"the call was dropped after {quiet:.1f} s without a word from the provider")
        self.end(call, None if flowing else call.setback or silence)

    def end_turn(self, started: float) -> None:
        """An agent that ends its turn while it still waits for the turn's first answer has given up on the model."""
        answered = any(not call.error and call.time.end >= started for call in reversed(self.calls))
        for call in [] if answered else list(self._under_way):
            if call.started >= started and not call.completion.has_content:
                self.abandon(call)

    def stalled(self, budget: float) -> Failure | None:
        """At the rollout's timeout: the provider's failure, if that and not the agent is what took the time."""
        if setback := next((call.setback for call in self._under_way if call.setback), None):
            return setback
        lost = self._backoff_seconds + max((time.time() - call.last_heard for call in self._under_way), default=0)
        heard = any(call.completion.has_content for call in self._under_way) or self._used["max_turns"]
        if lost > budget / 2 or (self._under_way and not heard):
            return ProviderUnavailable(
                f"the time ran out, with {lost:.1f} s lost to the provider's silence or failures"
            )
        return self.failure

    def close(self) -> None:
        for call in list(self._under_way):
            self.abandon(call)
            if call.handler:
                call.handler.cancel()

    @contextlib.contextmanager
    def _within_allowance(self) -> Iterator[None]:
        try:
            yield
        except LimitExceeded as error:
            self.failure = error
            raise
