"""One worker's part in one run's model calls: what they have cost, and whether they may go on."""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import Callable, Iterator

import msgspec

from ....pipeline.redis.call_reports import AccountReport, AccountState
from ....pipeline.spend import Spend
from ...failures import RunStopped
from .shared import Shared

CAP_SECONDS = 1
"""Under a spending cap, calls wait if the fleet's total is older than this."""


class Account(Shared):
    def __init__(self, run: str, uid: str, max_cost: float | None, sync: Callable[[], None] | None) -> None:
        """`sync` asks for a report to Redis. Without it the run is in this process alone, and `max_cost` is its cap."""
        self.spend = Spend()
        self.state = AccountState()
        self._id, self._run, self._uid, self._sync = secrets.token_hex(8), run, uid, sync
        self._answered: set[str] = set()
        self._stop: str | None = None
        """A reason to stop that this worker has found, until Redis has it."""
        self._most_usd = None if sync else max_cost
        """What this account may spend in all, if the other workers spend no more."""
        self._heard_at: float | None = None
        self._paused_at: float | None = None
        self._in_flight: set[Callable[[], None]] = set()
        """For each request in flight, the function that drops it."""
        self._confirmed: Spend | None = None
        self._reported = self.report()
        self._changed = asyncio.Event()

    @property
    def stopped_because(self) -> str:
        return self._stop or self.state.stop

    @property
    def may_call(self) -> bool:
        if self.stopped_because or self.state.is_paused or (self._sync and self._heard_at is None):
            return False
        is_current = self._heard_at is None or time.monotonic() - self._heard_at < CAP_SECONDS
        return self._most_usd is None or (is_current and self.spend.usd < self._most_usd)

    async def wait_until_it_may_call(self) -> None:
        """Raises RunStopped."""
        while not self.may_call:
            if self.stopped_because:
                raise RunStopped(f"The run has stopped. {self.stopped_because}")
            if self._sync and not self.state.is_paused:
                self._sync()
            self._changed.clear()
            await self._changed.wait()

    async def refresh(self) -> None:
        """Wait for the next state from Redis, and ask for it now."""
        asked_at = time.monotonic()
        while self._sync and (self._heard_at or 0) <= asked_at:
            self._sync()
            self._changed.clear()
            await self._changed.wait()

    @property
    def paused_seconds(self) -> float | None:
        return self._paused_at and time.monotonic() - self._paused_at

    @contextlib.contextmanager
    def calling(self, drop: Callable[[], None]) -> Iterator[None]:
        """Count the block as a request in flight, for which a pause waits. A pause that aborts calls `drop`."""
        self._in_flight.add(drop)
        try:
            yield
        finally:
            self._in_flight.remove(drop)
            if self._sync and not self._in_flight and not self.may_call:
                self._sync()

    def has_answered(self, endpoint_id: str) -> bool:
        return endpoint_id in self._answered or endpoint_id in self.state.answered

    def note_answer(self, endpoint_id: str) -> None:
        self._answered.add(endpoint_id)

    def add(self, usd: float | None, is_estimated: bool) -> None:
        self.spend.add(usd, is_estimated)
        if not self._sync and self._most_usd and self.spend.usd >= self._most_usd:
            self.stop(f"It has spent its limits.max_cost of ${self._most_usd:g}.")

    def stop(self, reason: str) -> None:
        self._stop = self._stop or reason
        self._changed.set()
        if self._sync:
            self._sync()

    def forget_state(self) -> None:
        """Make calls wait for the fleet's state, because the last one may be out of date."""
        self.state, self._heard_at = AccountState(), None

    def report(self) -> AccountReport:
        obeyed = 0 if self._in_flight and not self.may_call else self.state.signal
        spend, answered = copy.copy(self.spend), sorted(self._answered)
        return AccountReport(
            self._id, self._run, self._uid, spend, answered, self._stop, obeyed, not self.is_in_use, self._confirmed
        )

    def unreported(self) -> AccountReport | None:
        report = self.report()
        return report if report.stop or report != self._reported else None

    def apply(self, report: AccountReport, state: AccountState) -> None:
        """Take the state with which Redis answered the report."""
        self.state, self._heard_at = state, time.monotonic()
        self._most_usd = None if state.usd_left is None else report.spend.usd + state.usd_left
        if report.stop:
            self._stop = report.stop = None
        self._confirmed = report.spend if report.spend.is_anything else None
        self._reported = msgspec.structs.replace(report, confirmed=self._confirmed)
        self._paused_at = (self._paused_at or time.monotonic()) if state.is_paused else None
        for drop in self._in_flight if state.aborts else ():
            drop()
        # A pause does not wait for an account that Redis takes for idle, so it must report again before it calls.
        if report.is_idle:
            self.forget_state()
        if self._sync and self.is_in_use and (report.is_idle or report.obeyed != self.report().obeyed):
            self._sync()
        self._changed.set()
