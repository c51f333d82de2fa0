"""What the workers of all three stages share: the loop, the heartbeat, and stopping."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container
from typing import Any, Generic, TypeVar

from ..pipeline.redis.clients import WorkerClient
from ..pipeline.redis.store import RedisAway
from ..schemas.job import Job

ClientT = TypeVar("ClientT", bound=WorkerClient)
log = logging.getLogger(__name__)

# A worker that is not behind asks for work this often. So a trickle comes in batches, and no outage breaks anything.
POLL_SECONDS = 0.2
# Redis may have cut a batch of traces short at this size or more, so its taker may be behind.
LARGE_BATCH_BYTES = 2**20


def ids(job: Job) -> dict[str, str]:
    """A log record's `extra`."""
    return {"run": job.run, "rollout": job.rollout}


class CrashIsolation:
    """Work whose earlier holders died may be what killed them. One such job at a time starts, so that it cannot use
    up the last chances of the others; the next may follow when it has ended, or has run for a while."""

    SECONDS = 5

    def __init__(self) -> None:
        self._suspect: Job | None = None
        self._ends = 0.0

    def is_free(self, held: Container[Job]) -> bool:
        return not self._suspect or self._suspect not in held or time.monotonic() >= self._ends

    def begin(self, suspect: Job | None) -> None:
        if suspect:
            self._suspect, self._ends = suspect, time.monotonic() + self.SECONDS


class Worker(ABC, Generic[ClientT]):
    def __init__(self, client: ClientT) -> None:
        self.client = client
        self.handled: Counter[str] = Counter()
        """How much work ended in each way."""
        self.next_stage: Worker[Any] | None = None
        """The next stage's worker, if it is in this process."""
        self._wake = asyncio.Event()
        self._stopping = False
        self._out_of_time = False

    @property
    @abstractmethod
    def busy(self) -> int: ...

    @abstractmethod
    async def step(self, take_more: bool) -> bool:
        """Move work along. Returns whether more may be waiting."""

    @abstractmethod
    async def renew(self) -> None:
        """Renew the leases on what we hold."""

    @abstractmethod
    async def hand_back(self) -> None:
        """Give up what we still hold, so that another worker gets it at once."""

    def unfinished(self) -> bool:
        """Whether a drain has anything to wait for."""
        return self.busy > 0

    def wake(self) -> None:
        self._wake.set()

    def wake_next_stage(self) -> None:
        """Call when work has left. With nothing behind it to make up a batch, it need not wait."""
        if self.next_stage and not self.busy:
            self.next_stage.wake()

    def stop(self, drain: float) -> None:
        """Take no more work, finish what we hold within `drain` seconds, and hand back the rest."""
        self._stopping = True
        asyncio.get_running_loop().call_later(drain if self.unfinished() else 0, self._end_drain)
        self.wake()

    def _end_drain(self) -> None:
        self._out_of_time = True
        self.client.store.patient = False
        self.wake()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                heart = tasks.create_task(self._beat())
                with contextlib.suppress(RedisAway):
                    await self._work()
                self.client.store.patient = False
                try:
                    await self.hand_back()
                    heart.cancel()
                    await self.client.leave()
                except RedisAway as error:
                    heart.cancel()
                    log.warning("%s. What this worker held is recovered when its leases expire.", error)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self) -> None:
        while not self._out_of_time and not (self._stopping and not self.unfinished()):
            self._wake.clear()
            if await self.step(take_more=not self._stopping):
                await asyncio.sleep(0)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._wake.wait()

    async def _beat(self) -> None:
        refused: set[str] = set()
        while True:
            with contextlib.suppress(RedisAway):
                await self.renew()
                for run in set(await self.client.heartbeat(self.busy, self.handled.total())) - refused:
                    refused.add(run)
                    log.error("Refused: the run is from another version of rollstream", extra={"run": run})
            await asyncio.sleep(min(1, self.client.lease / 4))
