"""A pool of child processes that run reward code. A child that hangs or crashes fails only its own call."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

from ...schemas.encoding import decode, encode
from ..failures import RewardError
from ..host.process import Process, Tail, describe_exit, uninterrupted

DEFAULT_PROCESSES = 8
SLOW_SECONDS = 5
# Collecting garbage during its imports would add a fifth to the start of a child. Its `main` turns collection back on.
CHILD_PROGRAM = "import gc; gc.disable(); import {modules}; {package}.child.main()"


class _Child:
    process: Process

    def __init__(self) -> None:
        self._stderr = Tail(2000)
        self._line = b""
        self._answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    async def start(self, preload: Sequence[str]) -> Self:
        env = {name: value for name, value in os.environ.items() if name != "REDIS_URL"}
        modules = ", ".join(f"{__package__}.{name}" for name in ("child", *preload))
        argv = [sys.executable, "-P", "-c", CHILD_PROGRAM.format(modules=modules, package=__package__)]
        self.process = await Process.spawn(argv, env, None, self._receive, self._stderr)
        return self

    def ask(self, request: dict[str, Any], trace: bytes) -> None:
        self._answer = asyncio.get_running_loop().create_future()
        self.process.write(b"".join([encode(request), b"\n", trace, b"\n"]))

    async def answer(self) -> dict[str, Any]:
        await asyncio.wait([self._answer, self.process.exited], return_when=asyncio.FIRST_COMPLETED)
        if not self._answer.done():
            raise RewardError(f"its process {describe_exit(self.process.exited.result())}\n{self._stderr}".strip())
        return decode(self._answer.result())

    def _receive(self, data: bytes) -> None:
        self._line += data
        if data.endswith(b"\n") and not self._answer.done():
            self._answer.set_result(self._line)
            self._line = b""


class RewardPool:
    def __init__(self, size: int = DEFAULT_PROCESSES, preload: Sequence[str] = ()) -> None:
        """A child imports the modules of this package that `preload` names before any call's time starts."""
        self._size, self._preload = size, preload
        self._slots = asyncio.Semaphore(size)
        self._starting = asyncio.Lock()
        self._idle: list[_Child] = []

    async def call(self, request: dict[str, Any], trace: bytes, timeout: float) -> dict[str, Any]:
        """Run a reward function in a child, and return a dict with its `score` and any `answer`, or an `error`.

        If `trace` is empty, the function is only loaded and checked.
        """
        async with self._slot():
            child = await self._idle_child() or await self._new_child()
            try:
                async with asyncio.timeout(timeout):
                    child.ask(request, trace)
                    answer = await child.answer()
            except BaseException:
                await uninterrupted(child.process.close())
                raise
            self._idle.append(child)
            if len(self._idle) > self._size:
                await uninterrupted(self._idle.pop(0).process.close())
            return answer

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().process.close()

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Hold one of the pool's slots, for at most SLOW_SECONDS.

        A slow call may never end, so it must not block other calls. The caller limits how many calls run at once.
        """
        await self._slots.acquire()
        releases = [self._slots.release]

        def release() -> None:
            if releases:
                releases.pop()()

        timer = asyncio.get_running_loop().call_later(SLOW_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def _idle_child(self) -> _Child | None:
        while self._idle:
            child = self._idle.pop()
            if not child.process.exited.done():
                return child
            await child.process.close()
        return None

    async def _new_child(self) -> _Child:
        # Start one child at a time. With fast rewards a child is often free again before a second could start.
        async with self._starting:
            if child := await self._idle_child():
                return child
            child = await _Child().start(self._preload)
            try:
                # Wait for the line that says that the child is ready.
                await child.answer()
            except BaseException:
                await uninterrupted(child.process.close())
                raise
            return child
