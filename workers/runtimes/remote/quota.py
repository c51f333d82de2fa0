"""Waits out a provider's quota, with one request at a time, and without a deadlock between rollouts."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ...failures import BoxDenied, BoxError
from .provider import CAPACITY_SECONDS, NoCapacity

log = logging.getLogger(__name__)

LONGEST_PAUSE = 10
DEADLOCK_SECONDS = 30
WARN_EVERY_SECONDS = 300


class Quota:
    """A rollout may need a second box, as for a separate verifier. It goes before those that ask for their first."""

    def __init__(self) -> None:
        self._held: Counter[object] = Counter()
        """The number of boxes by rollout."""
        self._wanting_more: set[object] = set()
        self._asking = 0
        self._most_holders: int | None = None
        """After a deadlock, fewer rollouts get a first box, so that there is always room for a second."""
        self._first_line, self._second_line = asyncio.Lock(), asyncio.Lock()
        self._changed = asyncio.Event()
        self._last_change = time.monotonic()
        self._next_warning = 0.0

    async def acquire(self, holder: object, create: Callable[[], Awaitable[None]]) -> None:
        """Call `create` until it does not raise NoCapacity. Call `release` when that box has been removed."""
        is_second = holder in self._held
        line = self._second_line if is_second else self._first_line
        if not line.locked() and (is_second or self._has_room()) and not await self._try(holder, create):
            return
        try:
            if is_second:
                self._wanting_more.add(holder)
            async with line:
                await self._keep_trying(holder, create, is_second)
        finally:
            self._wanting_more.discard(holder)

    def release(self, holder: object) -> None:
        self._held -= Counter([holder])
        self._last_change = time.monotonic()
        self._changed.set()

    def _has_room(self) -> bool:
        return not self._wanting_more and len(self._held) + self._asking < (self._most_holders or float("inf"))

    async def _try(self, holder: object, create: Callable[[], Awaitable[None]]) -> NoCapacity | None:
        self._asking += 1
        try:
            await create()
        except NoCapacity as refusal:
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + WARN_EVERY_SECONDS
                log.warning("Rollouts wait for room at %s", refusal)
            return refusal
        finally:
            self._asking -= 1
        self._held[holder] += 1
        self._last_change = time.monotonic()
        return None

    async def _keep_trying(self, holder: object, create: Callable[[], Awaitable[None]], is_second: bool) -> None:
        began, pause = time.monotonic(), 0.25
        while True:
            self._changed.clear()
            if is_second or self._has_room():
                if not (refusal := await self._try(holder, create)):
                    return
                stuck_for = time.monotonic() - max(began, self._last_change)
                if is_second and stuck_for > DEADLOCK_SECONDS and self._wanting_more >= self._held.keys():
                    self._most_holders = max(1, len(self._held) - 1)
                    self._last_change = time.monotonic()
                    raise BoxError(f"{refusal}; every rollout that has a box needs a second, so this one gave way")
                if not self._held and stuck_for > CAPACITY_SECONDS:
                    raise BoxDenied(
                        f"There has been no room for an hour at {refusal}. Raise the quota, or ask for less."
                    )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._changed.wait()
            pause = min(2 * pause, LONGEST_PAUSE)
