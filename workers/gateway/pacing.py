"""Makes a busy worker read its providers' streams in small batches.

Most of a chunk's cost is in waking the worker, then the agent, then the worker again. So with many streams, the kernel
is told to keep each one's chunks until the next tick, when all of them are read and passed on together. That works
below TLS too.
"""

import asyncio
import contextlib
import os
import re
import socket
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator

import aiohttp

from .apis.answer import Answer

BUSY_STREAMS = 16
SECONDS_A_STREAM, LONGEST_TICK_SECONDS = 0.003, 0.1
UNPACED_SECONDS = 0.25
"""The start of an answer is passed on as it comes, so that a short answer is never delayed."""
BATCH_BYTES = 16 * 2**10
"""So much is read without waiting for the tick."""
# Only from Linux 4.18 on is a reader sure to be woken when its socket's low-water mark is lowered.
CAN_PACE = sys.platform == "linux" and [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [4, 18]


def _wake_at(connection: socket.socket, size: int) -> None:
    with contextlib.suppress(OSError):  # It has been closed.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)


class StreamPacer:
    def __init__(self) -> None:
        self._streams = 0
        self._held: set[socket.socket] = set()
        self._tick: asyncio.TimerHandle | None = None

    async def paced(
        self, chunks: AsyncIterator[bytes], response: aiohttp.ClientResponse, answer: Answer
    ) -> AsyncGenerator[bytes]:
        """Yield the response's chunks. The caller must add each to `answer`, and must close this generator."""
        transport = response.connection and response.connection.transport
        connection, paced_from = CAN_PACE and transport and transport.get_extra_info("socket"), None
        try:
            async for chunk in chunks:
                yield chunk
                if paced_from is None and answer.has_content:
                    paced_from, self._streams = time.monotonic() + UNPACED_SECONDS, self._streams + 1
                # A response that has arrived whole has given its connection back to the pool.
                is_going = connection and response.connection and not answer.raw_finish_reason
                if is_going and paced_from and self._streams >= BUSY_STREAMS and time.monotonic() > paced_from:
                    self._hold(connection)  # pyright: ignore[reportArgumentType]
        finally:
            self._streams -= paced_from is not None

    def _hold(self, connection: socket.socket) -> None:
        _wake_at(connection, BATCH_BYTES)
        self._held.add(connection)
        if not self._tick:
            seconds = min(self._streams * SECONDS_A_STREAM, LONGEST_TICK_SECONDS)
            self._tick = asyncio.get_running_loop().call_later(seconds, self._release)

    def _release(self) -> None:
        self._tick = None
        while self._held:
            _wake_at(self._held.pop(), 1)
