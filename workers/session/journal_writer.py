"""Sends one attempt's journal entries to Redis in the background, so that no model call waits for that."""

import asyncio
import contextlib

from ...pipeline.redis.clients import SessionClient
from ...pipeline.redis.store import RedisAway
from ...schemas.job import Job


class JournalWriter:
    def __init__(self, client: SessionClient, job: Job) -> None:
        self._client, self._job = client, job
        self._unsent: list[bytes] = []
        self._sending: asyncio.Task[None] | None = None

    def save(self, entry: bytes) -> None:
        self._unsent.append(entry)
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def flush(self) -> None:
        """Call this before the attempt ends in Redis. After that, its entries are refused."""
        if self._sending:
            await self._sending

    async def _send(self) -> None:
        with contextlib.suppress(RedisAway):
            while self._unsent:
                entries, self._unsent = self._unsent, []
                await self._client.keep_calls(self._job, entries)
