"""Sends the events of all a worker's attempts to Redis, in batches."""

import asyncio
import logging
from collections.abc import Callable

from ...pipeline.redis.clients import SessionClient
from ...pipeline.redis.store import RedisAway
from ...schemas.event import Event
from ...schemas.job import Job
from ..redaction import Redactor
from .events import EventBuffer, Pending

log = logging.getLogger(__name__)

BATCH_BYTES = 4 * 2**20
FAILURE_SECONDS = 1


class Publisher:
    """An event after a quiet time is sent at once. Later ones wait for the gap that `lua/events.lua` sets."""

    def __init__(self, client: SessionClient, first_version: Callable[[Job], int | None]) -> None:
        """`first_version` gives the policy version of an attempt's first call, once that is known."""
        self._client, self._first_version = client, first_version
        self._buffers: dict[Job, EventBuffer] = {}
        self._total = Pending()
        self._unpublished: dict[Job, None] = {}
        self._has_events = asyncio.Event()

    def open(self, job: Job, redactor: Redactor) -> EventBuffer:
        def on_pending() -> None:
            if job not in self._unpublished:
                self._unpublished[job] = None
                self._has_events.set()

        self._buffers[job] = EventBuffer(redactor, on_pending, self._total)
        return self._buffers[job]

    def close(self, job: Job) -> None:
        self._buffers.pop(job).close()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._has_events.wait()
            began, batch = loop.time(), self._next_batch()
            was_cut_short = bool(self._unpublished)
            # Events that are not sent here are sent with the next ones or the commit, so no failure need end this task.
            try:
                gap = await self._send(batch) if batch else 0
            except Exception as error:
                if not isinstance(error, RedisAway):
                    log.error("Cannot publish events: %s: %s", type(error).__name__, error)
                await asyncio.sleep(FAILURE_SECONDS)
            else:
                await asyncio.sleep(0 if was_cut_short else began + gap - loop.time())

    def _next_batch(self) -> dict[Job, list[Event]]:
        batch, size = {}, 0
        for job in list(self._unpublished):
            if size >= BATCH_BYTES:
                return batch
            if job in self._buffers and (events := self._buffers[job].pending()):
                batch[job] = events
                size += sum(len(event.data) for event in events)
            del self._unpublished[job]
        self._has_events.clear()
        return batch

    async def _send(self, batch: dict[Job, list[Event]]) -> float:
        versions = {job: version for job in batch if (version := self._first_version(job)) is not None}
        gap = await self._client.publish(batch, versions)
        for job, events in batch.items():
            if job in self._buffers:
                self._buffers[job].sent(events[-1].seq)
        return gap
