"""A route connects one seat to its model. It records the calls, and finds out who is at fault if one fails."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator

from ...configs.agent import AgentConfig
from ...schemas.encoding import encode
from ...schemas.messages import Message, ModelCall
from ..failures import AgentGaveUp, ContextExceeded, Failure, LimitExceeded, ProviderRejected, ProviderUnavailable
from ..recording import Events, SizeLimit
from .apis.answer import Answer
from .apis.base import Api, EndpointApi
from .apis.known import CHAT, ENDPOINT_APIS
from .apis.neutral import Json
from .budget import Budget
from .call import Call
from .earlier_answers import EarlierAnswers
from .endpoints.caller import Caller
from .errors import ABOUT_MAX_TOKENS
from .history import History
from .journal import SeatJournal
from .opaque import OpaqueStore
from .provider import Provider, backoff_seconds
from .sequences import Sequences
from .tree import MessageTree
from .turn_outcome import CallInfo, TurnOutcome

STREAMING_SECONDS = 2
"""An answer counts as still streaming if its last event arrived within this time."""
NOTICEABLE_HOLD_SECONDS = 0.25


def new_secret() -> str:
    return f"rs-{secrets.token_hex(24)}"


class Route:
    def __init__(self, agent: AgentConfig, caller: Caller, events: Events) -> None:
        self.secret = new_secret()
        """The API key that the agent is given. The gateway finds the route by it."""
        self.model = agent.model or ""
        self.sampling = agent.sampling.model_dump()
        self.caller, self.budget = caller, Budget(agent, caller.prices.configured or caller.prices.listed)
        self.journal: SeatJournal | None = None
        self.calls: list[ModelCall] = []
        self.tools: dict[str, Json] = {}
        self.outcome = TurnOutcome()
        self.trains, self.keeps_experts = agent.trains, bool(agent.client and agent.client.routed_experts)
        self.flaw: str | None = None
        """Why the recorded tokens are unfit for training, if they are."""
        self.silence_at_timeout = 0.0
        """For how many seconds a call had heard nothing from the provider when the agent's time ran out."""
        self._agent = agent
        self._events = events
        self._size_limit = SizeLimit("the conversation with the model")
        self.tree = MessageTree(self._size_limit)
        self.history = History()
        self._sequences = Sequences(self.tree)
        self.opaque = OpaqueStore()
        self.call_ids: set[str] = set()
        """The ids of the tool calls that the model has made."""
        self._earlier_answers = EarlierAnswers()
        self._under_way: set[Call] = set()
        self._broken_call: tuple[list[Message], int] | None = None
        """The messages of the last call whose stream broke, and the retries that it has had."""

    @property
    def provider(self) -> Provider:
        return self.caller.provider

    def environment(self, origin: str) -> dict[str, str]:
        """Return the environment variables that point an agent at this route, given the gateway's origin."""
        variables = {"OPENAI_BASE_URL": f"{origin}/v1", "ANTHROPIC_BASE_URL": origin, "GOOGLE_GEMINI_BASE_URL": origin}
        for vendor in ("OPENAI", "ANTHROPIC", "GEMINI"):
            variables |= {f"{vendor}_API_KEY": self.secret, f"{vendor}_MODEL": self.model}
        return variables

    def endpoint_api(self, agents: Api) -> EndpointApi:
        """Return the API in which the endpoint gets an agent's call. None speaks Gemini's, and only chat trains."""
        if self._agent.client and self._agent.client.api:
            return ENDPOINT_APIS[self._agent.client.api]
        return agents if isinstance(agents, EndpointApi) and not self.trains else CHAT

    def read_call(self, api: Api, request: Json) -> Call:
        """Raises one of MALFORMED if the request does not fit the API."""
        call = Call(api, self.endpoint_api(api), request, self.history.read(api, request))
        if call.is_translated:
            call.conversation = self.history.neutral_messages()
        self._earlier_answers.add_to(call)
        return call

    def begin(self, call: Call) -> None:
        """Start recording a call. Raises LimitExceeded."""
        call.turn = self._events.turn
        with self._within_size_limit():
            for tool in call.tools:
                if tool.name not in self.tools:
                    self._size_limit.spend(len(encode(tool.record())))
                    self.tools[tool.name] = tool.record()
            # In training, the messages are added to the tree later, because their place depends on the token ids that
            # come with the answer.
            call.parent = None if self.trains else self.tree.add_prompt(call.messages, call.parent)
        self._under_way.add(call)

    async def admit(self, call: Call) -> Failure | None:
        """Wait until the budgets allow the call or refuse it. Return the refusal, for which no call is recorded."""
        if self.budget.is_undecided:
            with self.caller.holding(call.tries):
                await self.budget.wait_until_decided()
        if refusal := self.budget.refusal():
            call.ended = True
            self._under_way.discard(call)
        else:
            self.budget.admit(call)
        return refusal

    def start_attempt(self, call: Call, answer: Answer) -> None:
        """Note that the call is being sent."""
        call.answer = answer
        call.attempt_started = call.last_heard = time.time()

    def discard(self, call: Call, answer: Answer, failure: Failure) -> None:
        """Note an answer that is not used. It is recorded if it has a count of tokens, a cost or a finish reason."""
        if answer.usage or answer.cost or answer.raw_finish_reason:
            with contextlib.suppress(LimitExceeded):
                self._add_record(record := call.record(self.model, answer, call.attempt_started, failure))
                self._events.emit("model.call", record.model_dump())
        if answer is call.answer:
            call.answer, call.retried_failure = call.endpoint_api.answer_type(), failure

    def note_broken_stream(self, call: Call, failure: Failure, retries_made: int) -> float | None:
        """Note a call that failed after the agent got some of its answer, so that only the agent can make it again.

        Returns the seconds that the agent should wait first, or None if it should not try.
        """
        is_retryable = isinstance(failure, ProviderUnavailable) and failure.retry_after is not None
        if not is_retryable or retries_made >= self.provider.retries:
            return None
        self._broken_call, seconds = (call.messages, retries_made + 1), backoff_seconds(retries_made)
        asyncio.get_running_loop().call_later(seconds, self.caller.clock.give_back, seconds)
        return seconds

    def retries_made(self, call: Call) -> int:
        """Return the retries that the call has had, which is not 0 if the agent is making a broken call again."""
        if not self._broken_call or self._broken_call[0] != call.messages:
            return 0
        (_, count), self._broken_call = self._broken_call, None
        return count

    def end(self, call: Call, failure: Failure | None = None, said: Message | None = None) -> None:
        """Record the call as answered with `said`, or as failed. Does nothing if the call has already ended."""
        if call.ended:
            return
        call.ended = True
        self._under_way.remove(call)
        record = call.record(self.model, call.answer, call.started, failure)
        with contextlib.suppress(LimitExceeded), self._within_size_limit():
            self._add_record(record)
            if failure:
                self.outcome.fail(self._explain_context_error(failure), bool(call.tools), call.messages)
                self.outcome.broken_texts += ["".join(call.answer.text)] if call.tools or call.answer.text else []
            else:
                self._record_answer(call, record, said or call.answer.message())
        if not failure:
            self.budget.add(call.answer.usage, call.answer.cost)
        self._events.emit("model.call", record.model_dump())

    def _add_record(self, record: ModelCall) -> None:
        self.calls.append(record)
        with self._within_size_limit():
            self._size_limit.spend(1024 + len(record.error.message if record.error else ""))

    def _record_answer(self, call: Call, record: ModelCall, said: Message) -> None:
        if not call.tokens:
            record.node = self.tree.add([said], call.parent, sampled=True)
        elif flaw := call.tokens.flaw(call.answer.usage):
            record.node = self.tree.add([said], self.tree.add(call.messages), sampled=True)
            self.flaw = self.flaw or flaw
        else:
            record.node, record.split_reason = self._sequences.add(call, said, call.tokens)
        record.weight_versions, record.sampling = call.tokens and call.tokens.weight_versions, call.sampling
        record.policy_version, record.later_policy_version = call.tries.policy_version, call.tries.later_policy_version
        record.finish_reason = call.answer.finish_reason()
        self._remember(call, record.node, said)
        self.outcome.succeed(CallInfo(call.started, bool(call.tools), call.messages), said)

    def _remember(self, call: Call, node: int | None, said: Message) -> None:
        """Keep what a later request needs in order to continue from this answer."""
        self.opaque.keep(said, opaque := call.answer.opaque())
        self._size_limit.spend(len(encode(opaque)))
        self.call_ids.update(it.id for it in said.tool_calls or [])
        self._earlier_answers.keep(call, node, said)

    def _explain_context_error(self, failure: Failure) -> Failure:
        """Turn a context error into ProviderRejected if `max_tokens` leaves no room for the first call.

        That is a mistake in the config. It must not be scored as an agent that used up its context window.
        """
        unanswered = not self.budget.answered_calls
        if isinstance(failure, ContextExceeded) and unanswered and ABOUT_MAX_TOKENS.search(failure.body):
            return ProviderRejected(f"{failure} (lower sampling.max_tokens)", failure.status_code)
        return failure

    def abandon(self, call: Call) -> None:
        """End a call that the agent stopped waiting for. Does nothing if the call has already ended.

        If the answer was complete or still streaming, the agent chose to stop, and the call counts as a success.
        Otherwise the agent gave up on the provider, and the call counts as the provider's failure. If the call was
        held, the agent may only have run out of patience, so the rollout is run again.
        """
        answer, quiet = call.answer, time.time() - call.last_heard
        is_streaming = answer.has_content and not answer.is_over and quiet < STREAMING_SECONDS
        # In training, an answer is of no use before its tokens have been read.
        was_answering = (answer.ending or is_streaming) and not self.trains
        silence = ProviderUnavailable(f"the call was dropped after {quiet:.1f} s with no data from the provider")
        # An answer that had begun is taken for the agent's own choice unless most of the call's time went on the hold.
        half = (time.time() - call.started) / 2
        least = max(1.0, half) if was_answering else min(NOTICEABLE_HOLD_SECONDS, max(0.05, half))
        if (held := call.tries.held_seconds) > least and not (was_answering and answer.ending):
            self.end(call, AgentGaveUp(f"the agent gave up on a model call that had to wait for {held:.1f} s"))
        else:
            self.end(call, None if was_answering else call.retried_failure or silence)

    def abandon_held_calls(self) -> None:
        """End the calls that are kept waiting, because the agent has stopped without their answers."""
        for call in list(self._under_way):
            was_held = call.tries.is_waiting or call.tries.held_seconds > NOTICEABLE_HOLD_SECONDS
            if was_held and not call.answer.has_content:
                self.abandon(call)

    def end_turn(self, started: float, reply: str) -> None:
        """Update the outcome at the end of a turn that began at the time `started`.

        A call that is still waiting for the turn's first answer counts as failed, because the agent gave up on the
        model. So does a held call, unless the agent's reply is the model's final answer.
        """
        if not self.outcome.is_from_model(reply):
            self.abandon_held_calls()
        for call in list(self._under_way):
            waiting = call.started >= started and not call.answer.has_content
            if waiting and not self.outcome.was_answered(bool(call.tools)):
                self.abandon(call)
        self.outcome.end_turn(reply)

    def time_out(self, budget: float) -> None:
        """Record a provider failure if the provider, and not the agent, caused the rollout's timeout.

        That is so if a call is being retried, if the current wait took over half of the `budget` seconds, or if a call
        is waiting and the model has never answered.
        """
        lost = self.silence_at_timeout = max((time.time() - call.last_heard for call in self._under_way), default=0)
        heard = any(call.answer.has_content for call in self._under_way) or self.budget.answered_calls
        if retried_failure := next((call.retried_failure for call in self._under_way if call.retried_failure), None):
            self.outcome.fail(retried_failure, offered_tools=True)
        elif lost > budget / 2 or (self._under_way and not heard):
            problem = f"the time ran out, with {lost:.1f} s lost to the provider's silence"
            self.outcome.fail(ProviderUnavailable(problem), offered_tools=True)

    def start_over(self) -> None:
        """End the calls of an agent that has been stopped, so that none of them fails the next agent's turn."""
        self._end_calls()
        self.outcome, self.silence_at_timeout = TurnOutcome(), 0.0

    def close(self) -> None:
        self._end_calls()
        self.caller.close()

    def _end_calls(self) -> None:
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
