"""Runs coroutines for a caller that is not async, or whose own event loop is busy, as in a notebook."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

CLEAN_UP_SECONDS = 60


class LoopThread:
    """An event loop in its own thread. Its tasks keep running between calls, while the caller does other work."""

    def __init__(self) -> None:
        started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        self._closing = asyncio.Event()
        self._exit: BaseException | None = None

        async def serve() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()

        def run_loop() -> None:
            try:
                asyncio.run(serve())
            except (SystemExit, KeyboardInterrupt) as error:
                # Unlike other exceptions, these two end the whole loop when a task raises them.
                self._exit = error

        self._thread = threading.Thread(target=run_loop, daemon=True)
        self._thread.start()
        self._loop = started.result()

    def start(self, work: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Awaitable[T]) -> T:
        """Run the work on the loop and return its result.

        Each Ctrl-C cancels the work. KeyboardInterrupt is raised once the work has cleaned up, or after
        CLEAN_UP_SECONDS.
        """
        tasks: list[asyncio.Task[Any] | None] = []
        ended = threading.Event()

        async def run() -> T:
            tasks.append(asyncio.current_task())
            try:
                return await work
            finally:
                ended.set()

        def cancel() -> None:
            if not tasks:
                self._loop.call_soon(cancel)
            elif tasks[0]:
                tasks[0].cancel()

        future = self.start(run())
        try:
            return future.result()
        except KeyboardInterrupt:
            deadline = time.monotonic() + CLEAN_UP_SECONDS
            while not ended.is_set() and time.monotonic() < deadline:
                with contextlib.suppress(KeyboardInterrupt):
                    self._loop.call_soon_threadsafe(cancel)
                    ended.wait(deadline - time.monotonic())
            raise

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def close(self) -> None:
        """End the loop. If a task ended it first, as by calling `sys.exit`, that task's exception is raised here."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(CLEAN_UP_SECONDS)
        if self._exit:
            raise self._exit from None
