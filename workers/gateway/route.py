"""A route connects one seat to its model. It enforces the seat's budgets and records the calls."""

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
from .turn_outcome import CallInfo, TurnOutcome

STREAMING_SECONDS = 2
"""An answer counts as still streaming if its last event arrived within this time."""
_ABOUT_MAX_TOKENS = re.compile(r"max_(completion_|output_)?tokens|in the completion")


def new_secret() -> str:
    return f"rs-{secrets.token_hex(24)}"


class Call:
    """A model call that is in progress."""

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
        self.retried_failure: Failure | None = None
        """The failure after which the gateway is retrying this call, if it is."""

    def note_retry(self, failure: Failure) -> None:
        self.retried_failure = failure


class Route:
    def __init__(self, agent: AgentConfig, provider: Provider, events: Events) -> None:
        self.secret = new_secret()
        """The API key that the agent is given. The gateway finds the route by it."""
        self.model = agent.model or ""
        self.provider = provider
        self.calls: list[ModelCall] = []
        self.tools: dict[str, Json] = {}
        self.outcome = TurnOutcome()
        self.trains = bool(agent.client and agent.client.type == "train")
        self.flaw: str | None = None
        """Why the recorded tokens are unfit for training, if they are."""
        self.spent_budget: str | None = None
        """The config key of the budget for which a call was refused, such as "max_turns"."""
        self._agent = agent
        self._sampling = agent.sampling.model_dump()
        self._events = events
        self._size_limit = SizeLimit("the conversation with the model")
        self.tree = MessageTree(self._size_limit)
        self.history = History()
        self._sequences = Sequences(self.tree)
        self._earlier_answers: dict[str | None, tuple[int | None, object]] = {}
        """The node and the `instructions` of each answer, by the id that `previous_response_id` may name."""
        self._used: Counter[str] = Counter()
        self._under_way: set[Call] = set()
        self._backoff_seconds = 0.0

    def environment(self, origin: str) -> dict[str, str]:
        """Return the environment variables that point an agent at this route, given the gateway's origin."""
        addresses = {"OPENAI": f"{origin}/v1", "ANTHROPIC": origin}
        return {
            f"{vendor}_{name}": value
            for vendor, address in addresses.items()
            for name, value in (("BASE_URL", address), ("API_KEY", self.secret), ("MODEL", self.model))
        }

    def check_budget(self) -> str | None:
        """Return the config key of a budget that is used up, or None if another call is allowed."""
        for budget, used in self._used.items():
            if (cap := getattr(self._agent, budget)) and used >= cap:
                self.spent_budget = budget
        return self.spent_budget

    def upstream_body(self, api: Api, request: Json) -> bytes:
        """Return the body to send to the provider: the agent's request with the seat's model and sampling."""
        body = api.with_sampling(request, self._sampling) | {"model": self.model}
        return self.history.encode(training_request(body) if self.trains else body)

    def begin(self, api: Api, request: Json) -> Call:
        """Start recording a call. Raises LimitExceeded, or one of MALFORMED if the request does not fit the API."""
        messages = self.history.read(api, request)
        earlier, instructions = self._earlier_answers.get(request.get("previous_response_id"), (None, None))
        # If the request continues an earlier response with the same instructions, the tree already has that system
        # message.
        messages = messages[1:] if instructions and instructions == request.get("instructions") else messages
        with self._within_size_limit():
            for tool in api.read_tools(request):
                if tool["name"] not in self.tools:
                    self._size_limit.spend(len(encode(tool)))
                    self.tools[tool["name"]] = tool
            # In training, the messages are added to the tree later, because their place depends on the token ids that
            # come with the answer.
            call = Call(api, request, messages, None if self.trains else self.tree.add_prompt(messages, earlier))
        self._under_way.add(call)
        return call

    def answered(self, call: Call) -> None:
        """Note that the provider has begun a successful response, and count the time that retries took."""
        if call.retried_failure:
            call.retried_failure = None
            self._backoff_seconds += time.time() - call.started

    def end(self, call: Call, failure: Failure | None = None) -> None:
        """Record the call as finished, or as failed with `failure`. Does nothing if the call has already ended."""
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
                self.outcome.fail(self._explain_context_error(failure), call.offered_tools, call.messages)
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
        self.outcome.succeed(CallInfo(call.started, call.offered_tools, call.messages), said)
        self._used["max_turns"] += 1

    def _explain_context_error(self, failure: Failure) -> Failure:
        """Turn a context error into ProviderRejected if `max_tokens` leaves no room for the first call.

        That is a mistake in the config. It must not be scored as an agent that used up its context window.
        """
        unanswered = not self._used["max_turns"]
        if isinstance(failure, ContextExceeded) and unanswered and _ABOUT_MAX_TOKENS.search(failure.body):
            return ProviderRejected(f"{failure} (lower sampling.max_tokens)", failure.status_code)
        return failure

    def abandon(self, call: Call) -> None:
        """End a call that the agent stopped waiting for. Does nothing if the call has already ended.

        If the answer was complete or still streaming, the agent chose to stop, and the call counts as a success.
        Otherwise the agent gave up on the provider, and the call counts as the provider's failure.
        """
        quiet = time.time() - call.last_heard
        was_answering = call.answer.raw_finish_reason or (call.answer.has_content and quiet < STREAMING_SECONDS)
        silence = ProviderUnavailable(f"the call was dropped after {quiet:.1f} s with no data from the provider")
        self.end(call, None if was_answering else call.retried_failure or silence)

    def end_turn(self, started: float, reply: str) -> None:
        """Update the outcome at the end of a turn that began at the time `started`.

        A call that is still waiting for the turn's first answer counts as failed, because the agent gave up on the
        model.
        """
        for call in list(self._under_way):
            waiting = call.started >= started and not call.answer.has_content
            if waiting and not self.outcome.was_answered(call.offered_tools):
                self.abandon(call)
        self.outcome.end_turn(reply)

    def time_out(self, budget: float) -> None:
        """Record a provider failure if the provider, and not the agent, caused the rollout's timeout.

        That is so if a call is being retried, if retries and the current wait took over half of the `budget` seconds,
        or if a call is waiting and the model has never answered.
        """
        lost = self._backoff_seconds + max((time.time() - call.last_heard for call in self._under_way), default=0)
        heard = any(call.answer.has_content for call in self._under_way) or self._used["max_turns"]
        if retried_failure := next((call.retried_failure for call in self._under_way if call.retried_failure), None):
            self.outcome.fail(retried_failure, offered_tools=True)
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
