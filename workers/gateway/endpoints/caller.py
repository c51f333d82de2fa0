"""Sends the requests of one seat or judge: each in its turn, to its replica, and at its run's cost."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from ....pipeline.redis.call_reports import Hold, Limits
from ...clock import AgentClock
from ...failures import Failure, ProviderDenied, ProviderUnavailable
from ..apis.answer import Answer
from ..apis.base import EndpointApi
from ..pacing import StreamPacer
from ..provider import MAX_BACKOFF_SECONDS, Provider
from .account import Account
from .endpoint import Endpoint
from .meter import Prices, Sent
from .queue import URGENT, Ticket, Turn

CHECK_SECONDS = 30
REASON_CHARACTERS = 300
WEIGHT_SYNC_SECONDS = 30
"""In training, a call waits this long in all for weight syncs. More refusals are taken for an outage."""
MOST_DROPS = 100


def hold_for(failure: Failure) -> Hold:
    retry_after = min(getattr(failure, "retry_after", 0) or 0, MAX_BACKOFF_SECONDS)
    reason = " ".join(str(failure).split())[:REASON_CHARACTERS]
    return Hold("limit" if failure.status_code == 429 else "outage", reason, retry_after)


@dataclass
class Tries:
    """One model call's requests so far."""

    retries_made: int = 0
    turn: Turn = field(default_factory=Turn)
    """The turn of the latest request."""
    is_waiting: bool = False
    """Whether the call is waiting now, for a hold or for its next try."""
    avoided: set[str] = field(default_factory=set)
    """The replicas that the call has left after a failure."""
    failures_here: int = 0
    """How often the call has failed on its present replica."""
    was_accepted: bool = False
    """Whether the provider has begun to answer any of them."""
    first_refused_at: float | None = None
    recoveries_seen: tuple[int, int] | None = None
    policy_version: int | None = None
    """The version that a trainer had named when the latest request was sent."""
    later_policy_version: int | None = None
    """Another version that it had named by the end of that request."""
    is_replayed: bool = False
    """Whether the answer comes from the journal, so that no request is sent."""
    has_reached_agent: bool = False
    """Whether part of the answer has been passed on, so that a pause cannot drop the request."""
    is_dropped: bool = False
    """Whether a pause is dropping the latest request."""
    drops: int = 0
    weight_sync_seconds: float = 0.0
    """How long the call has waited for weight syncs that the server told it of, by an abort or a 503."""
    _held_seconds: float = 0.0
    _held_since: float | None = None

    @property
    def held_seconds(self) -> float:
        """How long the call has waited for a limit, an outage, a pause or a budget."""
        return self._held_seconds + (time.monotonic() - self._held_since if self._held_since else 0)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._held_since = time.monotonic()
        try:
            yield
        finally:
            self._held_seconds, self._held_since = self.held_seconds, None


class Pool(Protocol):
    """What a Caller needs of the worker's `Endpoints`."""

    pacer: StreamPacer

    async def check_health(self, caller: "Caller", api: EndpointApi) -> None: ...

    def add(self, caller: "Caller") -> None: ...

    def remove(self, caller: "Caller") -> None: ...

    def watch(self, caller: "Caller") -> None: ...


@dataclass(eq=False)
class Caller:
    """Call `close` when it is no longer needed."""

    pool: Pool
    endpoint: Endpoint
    account: Account
    model: str
    providers: dict[str, Provider]
    """One for each replica, by URL."""
    limits: Limits
    prices: Prices
    retries: int
    patience: float
    task: Hashable
    started: float
    """When the rollout started, as a Unix time."""
    clock: AgentClock
    trains: bool = False
    is_check: bool = False
    """Whether it only makes a health check, which is never held or made again."""
    api: EndpointApi | None = field(default=None, init=False)
    """The API of its latest request."""
    has_been_answered: bool = field(default=False, init=False)
    blamed: Failure | None = field(default=None, init=False)
    """Its last failure that was found to be the call's own, and not an outage."""
    _url: str | None = field(default=None, init=False)
    """The replica whose load it counts in."""
    _last_url: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.pool.add(self)

    def close(self) -> None:
        self._move_to(None)
        self.pool.remove(self)

    @property
    def url(self) -> str:
        return self._last_url or next(iter(self.providers))

    @property
    def provider(self) -> Provider:
        return self.providers[self.url]

    @property
    def waits(self) -> bool:
        """Whether its calls wait out an outage. Nobody would take up the stop of a run that is cancelled."""
        return bool(self.retries) and not self.account.state.is_closed

    @property
    def endpoint_has_answered(self) -> bool:
        return self.account.has_answered(self.endpoint.queue.id)

    def is_weight_sync(self, tries: Tries, failure: Failure) -> bool:
        """Return whether the failure is one that a weight sync causes, and so says nothing against the server."""
        aborted_by = failure.aborted_by if isinstance(failure, ProviderUnavailable) else None
        if aborted_by == "pause":
            return tries.drops < MOST_DROPS
        has_patience = tries.weight_sync_seconds < min(self.patience, WEIGHT_SYNC_SECONDS)
        return self.trains and self.waits and has_patience and bool(aborted_by or failure.status_code == 503)

    def for_check(self, url: str | None = None) -> "Caller":
        """Return a new Caller for health checks, of one replica or of all."""
        providers = {
            name: replace(provider, timeout=min(provider.timeout, CHECK_SECONDS))
            for name, provider in self.providers.items()
            if url in (None, name)
        }
        checker = replace(self, providers=providers, retries=0, clock=AgentClock(), is_check=True)
        checker.api = self.api
        return checker

    @contextlib.contextmanager
    def waiting(self, tries: Tries) -> Iterator[None]:
        """Mark a wait that is not the agent's time."""
        tries.is_waiting = True
        try:
            with self.clock.paused():
                yield
        finally:
            tries.is_waiting = False

    @contextlib.contextmanager
    def holding(self, tries: Tries) -> Iterator[None]:
        """Mark a wait for the right to send a call. An agent that gives up on it is not judged."""
        with self.waiting(tries), tries.held():
            yield

    @contextlib.asynccontextmanager
    async def request(self, tries: Tries, api: EndpointApi, size: int, answer: Answer) -> AsyncIterator[Provider]:
        """Wait for a turn, and yield the provider for one request of `size` bytes. Raises RunStopped.

        The block reads the response into `answer`. However it ends, the answer's cost is counted.
        """
        if not self.api and not self.is_check:
            self.endpoint.queue.note_lead(max(0, time.time() - self.started))
        self.api = api
        turn = tries.turn = await self._take_turn(tries, size)
        self._choose_replica(tries)
        replica, queue = self.endpoint.replicas[self.url], self.endpoint.queue
        # Unless the block ends or fails, the call was dropped, and the provider may go on with it.
        was_cut = True
        accepted = self._accept_unless_refused() if turn.is_probe else None
        try:
            async with self._in_flight(tries):
                yield self.provider
        except Failure as failure:
            was_cut = answer.was_accepted and not failure.status_code
            self.clock.give_back(time.monotonic() - turn.began if isinstance(failure, ProviderUnavailable) else 0)
            is_blamed = not self.is_check and not self.is_weight_sync(tries, failure)
            if isinstance(failure, ProviderUnavailable | ProviderDenied) and is_blamed:
                # A failed connection is no task's fault, so each counts as a source of its own.
                replica.note_failure(self.task if failure.status_code else object())
            if turn.is_probe and isinstance(failure, ProviderUnavailable):
                queue.failed_probes += 1
                queue.begin_hold(hold_for(failure))
            else:
                self.note_sign_of_life(tries)
            raise
        else:
            was_cut = False
            self.note_sign_of_life(tries)
            self._note_answer(tries, api)
        finally:
            if accepted:
                accepted.cancel()
            named = self.account.state.policy_version
            tries.later_policy_version = None if named == tries.policy_version else named
            queue.end_probe(turn)
            queue.release(turn, self._count_cost(Sent(size, tries.was_accepted), answer, was_cut))
            tries.was_accepted |= answer.was_accepted

    @contextlib.asynccontextmanager
    async def _in_flight(self, tries: Tries) -> AsyncIterator[None]:
        """Let a pause wait for the block, or end it with ProviderUnavailable."""
        tries.policy_version, tries.is_dropped = self.account.state.policy_version, False
        until_dropped = asyncio.timeout(None)

        def drop() -> None:
            if not tries.is_dropped and not tries.has_reached_agent and not self.is_check:
                tries.is_dropped, tries.drops = True, tries.drops + 1
                until_dropped.reschedule(0)

        try:
            async with until_dropped:
                with self.account.calling(drop):
                    yield
        except TimeoutError:
            if not until_dropped.expired():
                raise
            remedy = "if it takes longer than the time between pauses, pause without abort"
            failure = ProviderUnavailable(f"a pause has dropped this call {tries.drops} times; {remedy}")
            failure.aborted_by, failure.retry_after = "pause", None
            raise failure from None

    def note_sign_of_life(self, tries: Tries) -> None:
        """End the hold if this call is its probe. A long answer need not be whole to show that the endpoint is back."""
        if tries.turn.is_probe and self.endpoint.queue.hold:
            self.endpoint.queue.end_hold("answered")

    def _accept_unless_refused(self) -> asyncio.TimerHandle | None:
        """End a hold for a rate limit unless the probe is soon refused. The answer itself may take minutes."""
        queue = self.endpoint.queue
        if not queue.hold or queue.hold.kind != "limit":
            return None
        return asyncio.get_running_loop().call_later(0.5 + 2 * self.endpoint.slowest_refusal, queue.end_hold, "healthy")

    async def _take_turn(self, tries: Tries, size: int) -> Turn:
        queue, account = self.endpoint.queue, self.account
        if account.may_call and (turn := queue.turn_at_once(self.limits)):
            return turn
        with self.holding(tries):
            while True:
                await account.wait_until_it_may_call()
                # A probe that has failed goes to the back, in case the fault is its own.
                place = URGENT if not self.waits else time.time() if tries.turn.is_probe else self.started
                ticket = Ticket(place, account, self.limits, lambda: self.endpoint.meter.estimate(size))
                if turn := queue.turn_at_once(self.limits) or await queue.wait(ticket):
                    return turn

    def _choose_replica(self, tries: Tries) -> None:
        replicas = self.endpoint.replicas
        if not self._url or self._url in tries.avoided or replicas[self._url].down_since:
            earlier = self._url
            self._move_to(None)
            self._move_to(replicas.choose(list(self.providers), tries.avoided))
            tries.failures_here *= self._url == earlier

    def _move_to(self, url: str | None) -> None:
        for it, change in ((self._url, -1), (url, 1)):
            if it and not self.is_check:
                self.endpoint.replicas[it].callers += change
        self._url, self._last_url = url, url or self._last_url

    def _note_answer(self, tries: Tries, api: EndpointApi) -> None:
        endpoint = self.endpoint
        endpoint.replicas[self.url].note_answer()
        endpoint.failures.clear()
        self.account.note_answer(endpoint.queue.id)
        if not self.is_check:
            self.has_been_answered, endpoint.answered_api, endpoint.last_answered_task = True, api, self.task
            endpoint.answers_after_refusal += tries.first_refused_at is not None

    def _count_cost(self, sent: Sent, answer: Answer, was_cut: bool) -> int:
        """Set the answer's cost, and add it to the run's. Return its tokens."""
        meter = self.endpoint.meter
        meter.learn(sent, answer)
        usage, is_estimated = meter.usage_of(sent, answer, was_cut)
        if not usage:
            # This makes the run's cost 0, and not unknown, if no call is ever answered.
            if any(self.prices) and not self.account.spend.priced_calls:
                self.account.add(0, False)
            return 0
        answer.cost = meter.cost_of(usage, answer, self.prices)
        # A broken answer with no count says nothing about whether the provider reports its costs.
        if answer.cost is not None or answer.usage or answer.is_over:
            self.account.add(answer.cost, is_estimated)
        return usage.input_tokens + usage.completion_tokens
