"""One rollout's way to its model, and the record of its calls."""

import asyncio
import contextlib
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator

from ...configs.agent import AgentConfig
from ...schemas.encoding import encode
from ...schemas.messages import Message, ModelCall, Span
from ..failures import ContextExceeded, Failure, LimitExceeded, ProviderRejected, ProviderUnavailable, as_error
from ..recording import Events, SizeLimit
from .apis.base import Api, Json
from .history import History
from .provider import Provider
from .sequences import Sequences
from .tokens import Tokens, training_request
from .tree import MessageTree
from .turn_outcome import Asking, TurnOutcome

FLOWING_SECONDS = 2
_ABOUT_MAX_TOKENS = re.compile(r"max_(completion_|output_)?tokens|in the completion")


def new_secret() -> str:
    return f"rs-{secrets.token_hex(24)}"


class Call:
    """A call under way."""

    def __init__(self, api: Api, request: Json, messages: list[Message], parent: int | None) -> None:
        self.api = api
        self.messages, self.parent = messages, parent
        self.tokens: Tokens | None = None
        self.offered_tools = bool(request.get("tools"))
        self.instructions = request.get("instructions")
        self.started = self.last_heard = time.time()
        self.answer = api.answer_type(request)
        self.handler = asyncio.current_task()
        self.ended = False
        self.setback: Failure | None = None
        """The failure that we are backing off from."""

    def set_back(self, failure: Failure) -> None:
        self.setback = failure


class Route:
    def __init__(self, agent: AgentConfig, provider: Provider, events: Events) -> None:
        self.secret = new_secret()
        self.model = agent.model or ""
        self.provider = provider
        self.calls: list[ModelCall] = []
        self.tools: dict[str, Json] = {}
        self.outcome = TurnOutcome()
        self.trains = bool(agent.client and agent.client.type == "train")
        self.flaw: str | None = None
        """Why the tokens are unfit for training."""
        self.spent_budget: str | None = None
        """The config's key for the budget that made us refuse a call."""
        self._agent = agent
        self._sampling = agent.sampling.model_dump()
        self._events = events
        self._size_limit = SizeLimit("the conversation with the model")
        self.tree = MessageTree(self._size_limit)
        self.history = History()
        self._sequences = Sequences(self.tree)
        self._earlier_answers: dict[str | None, tuple[int | None, object]] = {}
        self._used: Counter[str] = Counter()
        self._under_way: set[Call] = set()
        self._backoff_seconds = 0.0

    def environment(self, origin: str) -> dict[str, str]:
        """For an agent that finds the gateway at that origin."""
        addresses = {"OPENAI": f"{origin}/v1", "ANTHROPIC": origin}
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

    def upstream_body(self, api: Api, request: Json) -> bytes:
        """The agent's request under the seat's model and sampling."""
        body = api.with_sampling(request, self._sampling) | {"model": self.model}
        return self.history.encode(training_request(body) if self.trains else body)

    def begin(self, api: Api, request: Json) -> Call:
        """Raises one of MALFORMED for a request that is not of that API."""
        messages = self.history.read(api, request)
        earlier, instructions = self._earlier_answers.get(request.get("previous_response_id"), (None, None))
        # A path that is continued already holds them.
        messages = messages[1:] if instructions and instructions == request.get("instructions") else messages
        with self._within_size_limit():
            for tool in api.read_tools(request):
                if tool["name"] not in self.tools:
                    self._size_limit.spend(len(encode(tool)))
                    self.tools[tool["name"]] = tool
            # In training only the answer's ids tell where the messages belong.
            call = Call(api, request, messages, None if self.trains else self.tree.add_prompt(messages, earlier))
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
        record = ModelCall(
            model=self.model,
            endpoint=call.api.path,
            usage=call.answer.usage,
            time=Span(start=call.started, end=time.time()),
            error=failure and as_error(failure),
        )
        self.calls.append(record)
        with contextlib.suppress(LimitExceeded), self._within_size_limit():
            self._size_limit.spend(1024 + len(str(failure)))
            if failure:
                self.outcome.fail(self._blame_config(failure), call.offered_tools, call.messages)
            else:
                self._record_answer(call, record)
        if usage := call.answer.usage:
            self._used["max_input_tokens"] += usage.input_tokens
            self._used["max_output_tokens"] += usage.completion_tokens
            self._used["max_total_tokens"] += usage.input_tokens + usage.completion_tokens
        self._events.emit("model.call", record.model_dump())

    def _record_answer(self, call: Call, record: ModelCall) -> None:
        said = call.answer.message()
        if not call.tokens:
            record.node = self.tree.add([said], call.parent, sampled=True)
        elif flaw := call.tokens.flaw(call.answer.usage):
            record.node = self.tree.add([said], self.tree.add(call.messages), sampled=True)
            self.flaw = self.flaw or flaw
        else:
            record.node = self._sequences.add(call.messages, said, call.tokens)
        record.weight_versions = call.tokens.weight_versions if call.tokens else None
        record.finish_reason = call.answer.finish_reason()
        if call.answer.id:
            self._earlier_answers[call.answer.id] = record.node, call.instructions
        self.outcome.succeed(Asking(call.started, call.offered_tools, call.messages), said)
        self._used["max_turns"] += 1

    def _blame_config(self, failure: Failure) -> Failure:
        """A first call with no room for its `max_tokens` is not an agent that used up its context."""
        unanswered = not self._used["max_turns"]
        if isinstance(failure, ContextExceeded) and unanswered and _ABOUT_MAX_TOKENS.search(failure.body):
            return ProviderRejected(f"{failure} (lower sampling.max_tokens)", failure.status_code)
        return failure

    def abandon(self, call: Call) -> None:
        """The agent hung up. That was its own choice only if the model's answer was flowing, or whole."""
        quiet = time.time() - call.last_heard
        flowing = call.answer.raw_finish_reason or (call.answer.has_content and quiet < FLOWING_SECONDS)
        silence = ProviderUnavailable(f"the call was dropped after {quiet:.1f} s without a word from the provider")
        self.end(call, None if flowing else call.setback or silence)

    def end_turn(self, started: float, reply: str) -> None:
        """An agent that ends its turn while it still waits for the turn's first answer has given up on the model."""
        for call in list(self._under_way):
            waiting = call.started >= started and not call.answer.has_content
            if waiting and not self.outcome.was_answered(call.offered_tools):
                self.abandon(call)
        self.outcome.end_turn(reply)

    def time_out(self, budget: float) -> None:
        """At the rollout's timeout: it is the provider's failure, if that and not the agent is what took the time."""
        lost = self._backoff_seconds + max((time.time() - call.last_heard for call in self._under_way), default=0)
        heard = any(call.answer.has_content for call in self._under_way) or self._used["max_turns"]
        if setback := next((call.setback for call in self._under_way if call.setback), None):
            self.outcome.fail(setback, offered_tools=True)
        elif lost > budget / 2 or (self._under_way and not heard):
            problem = f"the time ran out, with {lost:.1f} s lost to the provider's silence or failures"
            self.outcome.fail(ProviderUnavailable(problem), offered_tools=True)

    def close(self) -> None:
        for call in list(self._under_way):
            self.abandon(call)
            if call.handler:
                call.handler.cancel()

    @contextlib.contextmanager
    def _within_size_limit(self) -> Iterator[None]:
        try:
            yield
        except LimitExceeded as error:
            self.outcome.fail(error)
            raise
