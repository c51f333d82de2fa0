"""Bounds what the live rollouts of one worker record together, so that chatty agents cannot exhaust its memory."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from .failures import WorkerFull

SHARE_OF_HOST = 1 / 8


class WorkerMemory:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit or int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * SHARE_OF_HOST)
        self.used = self.attempts = 0

    @property
    def has_room(self) -> bool:
        """Whether another rollout may start. The other half of the limit is for those that are running."""
        return self.used < self.limit / 2

    @contextlib.contextmanager
    def share(self) -> Iterator[None]:
        """Count what the block and its tasks record, until it ends."""
        token = current_share.set(share := Share(self))
        self.attempts += 1
        try:
            yield
        finally:
            current_share.reset(token)
            self.attempts -= 1
            share.close()


class Share:
    """What one attempt has recorded."""

    def __init__(self, memory: WorkerMemory) -> None:
        self._memory: WorkerMemory | None = memory
        self._used = 0

    def add(self, size: int) -> None:
        """Raises WorkerFull."""
        if not (memory := self._memory):
            return
        self._used += size
        memory.used += size
        if memory.used > memory.limit and self._used > memory.limit / memory.attempts:
            raise WorkerFull(
                f"the worker's {memory.attempts} live rollouts recorded over {memory.limit:,} bytes together, and this "
                f"one {self._used:,}; lower the concurrency, or raise `worker session --max-recorded`"
            )

    def close(self) -> None:
        if self._memory:
            self._memory.used -= self._used
        self._memory = None


current_share: ContextVar[Share | None] = ContextVar("current_share", default=None)
