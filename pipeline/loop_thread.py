"""Runs coroutines for a caller that is not async, or whose own loop is busy, as in a notebook."""

import asyncio
import threading
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class LoopThread:
    """An event loop in a thread. What runs there goes on while the caller computes."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def call(self, work: Awaitable[T]) -> T:
        async def wait() -> T:
            try:
                return await work
            finally:
                over.set()

        over = threading.Event()
        future = asyncio.run_coroutine_threadsafe(wait(), self._loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            # Its clean-up must run before the caller's.
            future.cancel()
            over.wait(60)
            raise

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
