"""Paces the start of agents. A start is mostly CPU, and hundreds at once would starve the sessions that are live."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

STARTS_A_CORE = 2
LOOK_SECONDS = 0.05
BUSY_PERCENT = 75
STUCK_SECONDS = 3


class StartLimiter:
    """Beyond a few at once, an agent starts only if the CPU has room, or if those before it seem stuck."""

    def __init__(self, on_clear: Callable[[], None] = lambda: None) -> None:
        self.waiting = 0
        self._on_clear = on_clear
        self._width = STARTS_A_CORE * (os.cpu_count() or 1)
        self._starting: dict[object, float] = {}
        self._queue = asyncio.Lock()
        self._one_left = asyncio.Event()

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[float]:
        """Hold it while the agent starts. Yields the seconds waited."""
        now, ticket = asyncio.get_running_loop().time, object()
        arrived = now()
        self.waiting += 1
        try:
            async with self._queue:
                while self._is_full(now()) and await self._cpu_stays_busy():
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
            self._one_left.set()

    def _is_full(self, now: float) -> bool:
        return sum(now - since < STUCK_SECONDS for since in self._starting.values()) >= self._width

    async def _cpu_stays_busy(self) -> bool:
        """Waits a moment, or until a start has ended."""
        import psutil

        self._one_left.clear()
        try:
            async with asyncio.timeout(LOOK_SECONDS):
                return await self._one_left.wait()
        except TimeoutError:
            return psutil.cpu_percent() >= BUSY_PERCENT
