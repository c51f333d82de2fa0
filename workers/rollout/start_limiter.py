"""Limits how many agents start at once. A start is mostly CPU work, and hundreds would stall the live sessions."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

STARTS_PER_CORE = 2
POLL_SECONDS = 0.05
BUSY_PERCENT = 75
STUCK_SECONDS = 3


class StartLimiter:
    """Lets STARTS_PER_CORE agents for each core start at once, and more only while CPU use is under BUSY_PERCENT.

    A start that has taken over STUCK_SECONDS no longer counts toward the limit, so that stuck agents do not block
    others.
    """

    def __init__(self, on_clear: Callable[[], None] = lambda: None) -> None:
        """`on_clear` is called each time the number of waiting starts drops to zero."""
        self.waiting = 0
        self._on_clear = on_clear
        self._limit = STARTS_PER_CORE * (os.cpu_count() or 1)
        self._starting: dict[object, float] = {}
        self._queue = asyncio.Lock()
        self._start_ended = asyncio.Event()

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[float]:
        """Wait until an agent may start, and hold a slot during the block. Yields the seconds spent waiting."""
        now, ticket = asyncio.get_running_loop().time, object()
        arrived = now()
        self.waiting += 1
        try:
            async with self._queue:
                while self._is_full(now()) and await self._should_keep_waiting():
                    pass
                self._starting[ticket] = now()
        finally:
            self.waiting -= 1
            if not self.waiting:
                self._on_clear()
        try:
            yield now() - arrived
        finally:
            del self._starting[ticket]
            self._start_ended.set()

    def _is_full(self, now: float) -> bool:
        return sum(now - since < STUCK_SECONDS for since in self._starting.values()) >= self._limit

    async def _should_keep_waiting(self) -> bool:
        """Wait briefly. Return False if the CPU has room for a start beyond the limit.

        Return True as soon as another start ends, so that the caller checks the limit again.
        """
        import psutil

        self._start_ended.clear()
        try:
            async with asyncio.timeout(POLL_SECONDS):
                return await self._start_ended.wait()
        except TimeoutError:
            return psutil.cpu_percent() >= BUSY_PERCENT
