"""The base class of all three stages' workers: the main loop, the heartbeat and shutdown."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container
from typing import Any, Generic, Protocol, TypeVar

from ..pipeline.redis.call_reports import AccountReport
from ..pipeline.redis.clients import WorkerClient
from ..pipeline.redis.store import RedisAway
from ..pipeline.spend import Spend
from ..schemas.job import Job

ClientT = TypeVar("ClientT", bound=WorkerClient)
log = logging.getLogger(__name__)

# A worker with no backlog polls for work this often. With polling, work that arrives slowly is still taken in batches,
# and nothing has to be restored after a Redis outage.
POLL_SECONDS = 0.2
# Redis limits a batch of traces by size. A batch at least this large may have been cut short, so more may be waiting.
LARGE_BATCH_BYTES = 2**20
BACKLOG_SECONDS = 2


def ids(job: Job) -> dict[str, str]:
    """Return the job's ids, to pass as `extra` to a logging call."""
    return {"run": job.run, "rollout": job.rollout}


class CrashIsolation:
    """Starts suspect jobs one at a time. A job is suspect if earlier workers died while they held it.

    Such a job may have caused those crashes, and another crash would use up the last attempts of all the suspects in
    this worker. So the next suspect starts only when the previous one has ended or has run for SECONDS.
    """

    SECONDS = 5

    def __init__(self) -> None:
        self._suspect: Job | None = None
        self._ends = 0.0

    def is_free(self, held: Container[Job]) -> bool:
        """Return whether another suspect may start, given the jobs that the worker holds."""
        return not self._suspect or self._suspect not in held or time.monotonic() >= self._ends

    def begin(self, suspect: Job | None) -> None:
        if suspect:
            self._suspect, self._ends = suspect, time.monotonic() + self.SECONDS


class ModelCalls(Protocol):
    """What a worker needs to know of the model calls of its agents or judges."""

    def unreported(self) -> list[AccountReport]: ...

    def spend(self) -> Spend: ...

    def waiting_calls(self) -> int: ...


class Worker(ABC, Generic[ClientT]):
    def __init__(self, client: ClientT) -> None:
        self.client = client
        self.handled: Counter[str] = Counter()
        """The number of finished items, by outcome."""
        self.next_stage: Worker[Any] | None = None
        """The next stage's worker, if it is in this process."""
        self._wake = asyncio.Event()
        self._stopping = False
        self._out_of_time = False
        client.unreported_accounts = lambda: self.model_calls.unreported() if self.model_calls else []

    @property
    def model_calls(self) -> ModelCalls | None:
        return None

    @property
    @abstractmethod
    def busy(self) -> int:
        """The number of items that this worker holds: rollouts, traces or runs, depending on its stage."""

    @abstractmethod
    async def step(self, take_more: bool) -> bool:
        """Do one round of work, taking new work only if `take_more`. Return whether more may be waiting."""

    @abstractmethod
    async def renew(self) -> None:
        """Renew the leases on the work that this worker holds."""

    @abstractmethod
    async def hand_back(self) -> None:
        """Release the work that this worker still holds, so that another worker can take it at once."""

    def unfinished(self) -> bool:
        """Return whether there is work in progress that a drain should wait for."""
        return self.busy > 0

    async def backlog(self) -> int | None:
        """Return how many rollouts wait for this stage over the fleet, or None if Redis does not answer soon."""
        with contextlib.suppress(TimeoutError, RedisAway):
            async with asyncio.timeout(BACKLOG_SECONDS):
                return await self.client.backlog()

    def wake(self) -> None:
        self._wake.set()

    def wake_next_stage(self) -> None:
        """If this worker is now idle, wake the next stage: no more results are coming to fill its batch."""
        if self.next_stage and not self.busy:
            self.next_stage.wake()

    def stop(self, drain: float) -> None:
        """Stop taking work, allow `drain` seconds to finish the work in progress, and hand back the rest."""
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
                heartbeat = tasks.create_task(self._send_heartbeats())
                with contextlib.suppress(RedisAway):
                    await self._work()
                self.client.store.patient = False
                try:
                    await self.hand_back()
                    heartbeat.cancel()
                    await self.client.leave()
                except RedisAway as error:
                    heartbeat.cancel()
                    log.warning("%s. Other workers take over this worker's work when its leases expire.", error)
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

    async def _send_heartbeats(self) -> None:
        refused: set[str] = set()
        while True:
            with contextlib.suppress(RedisAway):
                await self.renew()
                for run in set(await self.client.heartbeat(self.busy, self.handled.total())) - refused:
                    refused.add(run)
                    log.error(
                        "Refused: the run is from another version of rollstream; serve it with workers of that version",
                        extra={"run": run},
                    )
            await asyncio.sleep(min(1, self.client.lease / 4))
