"""One worker's calls that wait for their turn at an endpoint. Redis grants the turns (`lua/calls.lua`)."""

import asyncio
import bisect
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from ....pipeline.redis.call_reports import Hold, Limits, QueueReport, QueueState, Refusals
from .account import Account

TICKETS_SENT = 64
RESEND_SECONDS = 1.5
"""All tickets are sent again this often, in case Redis has dropped them, or the reply that granted them was lost."""
URGENT, LAST = 0.0, 9e12
"""Two places in the order. Other tickets have the time at which their rollout started, so older rollouts go first."""


@dataclass(frozen=True)
class Turn:
    """The right to send one request. Give it to `CallQueue.release` when the request has ended."""

    tokens: int = 0
    pace: int = 0
    is_probe: bool = False
    began: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Ticket:
    place: float
    account: Account
    limits: Limits
    tokens: Callable[[], int]
    """Estimates the call's tokens. The estimate improves while the call waits."""
    number: int = field(default_factory=itertools.count().__next__)
    turn: "asyncio.Future[Turn | None]" = field(default_factory=asyncio.Future)


class CallQueue:
    def __init__(self, endpoint_id: str, sync: Callable[[], None], is_shared: bool) -> None:
        """`sync` asks for a report to Redis. A shared queue holds its first call until it has the fleet's state."""
        self.id, self._sync = endpoint_id, sync
        self.state = QueueState(is_open=not is_shared)
        self.in_flight = 0
        self.failed_probes = 0
        self._tickets: list[Ticket] = []
        self._in_redis: dict[str, tuple[Ticket, int]] = {}
        """The tickets of the last report by their text, each with its estimate of tokens."""
        self._resent_at = 0.0
        self._is_probing = False
        self._sent_at: deque[float] = deque(maxlen=1000)
        self._limits = Limits()
        self._corrections: list[tuple[float, int]] = []
        self._lead: float | None = None
        self._new_hold: Hold | None = None
        self._recovery: Literal["answered", "healthy"] | None = None
        self._refusals: Refusals | None = None

    @property
    def hold(self) -> Hold | None:
        return None if self._recovery else self._new_hold or self.state.hold

    @property
    def waiting(self) -> int:
        return len(self._tickets)

    @property
    def needs_redis(self) -> bool:
        return bool(not self.state.is_open or self._tickets or self._new_hold or self._refusals)

    def turn_at_once(self, limits: Limits) -> Turn | None:
        """Return a turn if the endpoint has no limit, pace or hold. That takes no request to Redis."""
        return None if limits or self._new_hold or not self.state.is_open else self._begin(Turn())

    async def wait(self, ticket: Ticket) -> Turn | None:
        """Return the ticket's turn, or None if its run's calls were held meanwhile."""
        bisect.insort(self._tickets, ticket, key=lambda it: it.place)
        self._sync()
        try:
            return await ticket.turn
        except asyncio.CancelledError:
            if ticket in self._tickets:
                self._tickets.remove(ticket)
            elif not ticket.turn.cancelled() and (turn := ticket.turn.result()):
                self.release(turn, 0)
                self.end_probe(turn)
            raise

    def release(self, turn: Turn, tokens: int) -> None:
        """`tokens` is what the request really used."""
        self.in_flight -= 1
        if turn.tokens:
            self._corrections.append((turn.began, tokens - turn.tokens))
        if not self.state.is_open:
            self._sync()

    def end_probe(self, turn: Turn) -> None:
        """Let the next probe go, if this turn was one."""
        self._is_probing &= not turn.is_probe

    def note_lead(self, seconds: float) -> None:
        self._lead = seconds

    def note_refusal(self, turn: Turn, refusal: Hold) -> None:
        """Report an answer of 429, so that the whole fleet slows down."""
        paces = [*(self._refusals.paces if self._refusals else ()), turn.pace]
        recent = len(self._sent_at) - bisect.bisect(self._sent_at, time.monotonic() - 1)
        self._refusals = Refusals(paces, refusal, recent)
        self.state.is_open = False
        self._sync()

    def begin_hold(self, hold: Hold) -> None:
        """Hold the fleet's calls, or go on holding them after a probe has failed."""
        self._new_hold, self._recovery = hold, None
        self._sync()

    def end_hold(self, recovery: Literal["answered", "healthy"]) -> None:
        self._new_hold, self._recovery, self.failed_probes = None, recovery, 0
        self._sync()

    def report(self, worker: str) -> QueueReport:
        """Return the next report. Its news are not repeated in later ones."""
        now, earlier = time.monotonic(), self._in_redis
        self._in_redis = {}
        for ticket in self._tickets[:TICKETS_SENT]:
            tokens, kind = ticket.tokens(), "urgent" if ticket.place == URGENT else "plain"
            self._in_redis[f"{worker} {ticket.number} {tokens} {kind}"] = ticket, tokens
        if resend := now - self._resent_at > RESEND_SECONDS:
            self._resent_at = now
        limits = {ticket.limits for ticket, _ in self._in_redis.values()}
        if limits or not self.in_flight:
            self._limits = Limits()
            for it in limits:
                self._limits = self._limits.stricter(it)
        report = QueueReport(
            self.id,
            self.in_flight,
            len(self._tickets),
            self._is_probing,
            [(it.place, text) for text, (it, _) in self._in_redis.items() if resend or text not in earlier],
            [text for text in earlier if text not in self._in_redis],
            [(now - began, tokens) for began, tokens in self._corrections],
            self._limits or None,
            self._lead,
            self._new_hold,
            self._recovery,
            self._refusals,
        )
        self._corrections, self._lead, self._refusals = [], None, None
        return report

    def apply(self, report: QueueReport, state: QueueState, is_late: bool) -> None:
        """Take the state with which Redis answered the report.

        Turns that arrive late are not used, because their calls could crowd those that were granted after them.
        """
        self.state = state
        self._new_hold = None if self._new_hold is report.hold else self._new_hold
        self._recovery = None if report.recovery else self._recovery
        self.state.is_open &= not self._refusals
        for text in state.granted:
            ticket, tokens = self._in_redis.pop(text, (None, 0))
            is_probe = text == state.probe
            if ticket and not is_late and (is_probe or not self._new_hold or ticket.place == URGENT):
                self._grant(ticket, Turn(tokens, state.pace, is_probe))
            elif tokens:
                self._corrections.append((time.monotonic(), -tokens))
        if state.is_open:
            self._in_redis = {}
        self._resent_at = 0.0 if is_late else self._resent_at
        for ticket in self._tickets:
            if ticket.turn.done():
                continue
            if not ticket.account.may_call or (ticket.place == LAST and not self.hold):
                ticket.turn.set_result(None)
            elif turn := self.turn_at_once(ticket.limits):
                ticket.turn.set_result(turn)
        self._tickets = [ticket for ticket in self._tickets if not ticket.turn.done()]

    def _grant(self, ticket: Ticket, turn: Turn) -> None:
        if not ticket.turn.done() and ticket.account.may_call:
            self._is_probing |= turn.is_probe
            ticket.turn.set_result(self._begin(turn))

    def _begin(self, turn: Turn) -> Turn:
        self.in_flight += 1
        self._sent_at.append(turn.began)
        return turn
