"""A time budget that stands still while its owner waits through no fault of its own."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator


class AgentClock:
    """Measures the agent's time over all its turns. Time that rollstream itself spends waiting is not counted."""

    def __init__(self) -> None:
        self.used = 0.0
        """The seconds that the agent has used so far. It is brought up to date at each pause and at a block's end."""
        self._timeout: asyncio.Timeout | None = None
        self._ends_at: float | None = None
        """The value of `used` at which the current `running` block is cancelled, or None outside such a block."""
        self._pauses = 0
        self._counting_since = 0.0

    @contextlib.asynccontextmanager
    async def running(self, seconds: float) -> AsyncIterator[None]:
        """Count the block's time as the agent's. Cancel the block and raise TimeoutError after `seconds`."""
        async with asyncio.timeout(None) as self._timeout:
            self._ends_at = self.used + seconds
            self._set_deadline()
            try:
                yield
            finally:
                self._count()
                self._ends_at = None

    @property
    def ran_out(self) -> bool:
        """Whether the latest `running` block was cancelled because the agent's time was used up."""
        return bool(self._timeout and self._timeout.expired())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock during the block, for a wait that is not the agent's. Pauses may overlap."""
        self._count()
        self._pauses += 1
        self._set_deadline()
        try:
            yield
        finally:
            self._pauses -= 1
            self._set_deadline()

    def give_back(self, seconds: float) -> None:
        """Do not count the last `seconds`, which have turned out to be lost.

        It reaches back no further than the last pause or the last such call, so no time is given back twice.
        """
        self._count(less=seconds)
        self._set_deadline()

    def read(self) -> float:
        """Return the seconds used up to this moment."""
        self.give_back(0)
        return self.used

    def advance_to(self, used: float) -> None:
        """Count the time that an earlier attempt had used when it got as far."""
        self.used = max(self.read(), used)
        self._set_deadline()

    def _count(self, less: float = 0) -> None:
        if self._ends_at is not None and not self._pauses:
            self.used += max(0.0, time.monotonic() - self._counting_since - less)

    def _set_deadline(self) -> None:
        self._counting_since = time.monotonic()
        if self._timeout and self._ends_at is not None and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + self._ends_at - self.used
            self._timeout.reschedule(None if self._pauses else deadline)
