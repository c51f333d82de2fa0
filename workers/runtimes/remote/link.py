"""The worker's end of the link to a remote box: one unbroken flow of bytes each way, over streams that may drop."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable

from ...clock import AgentClock
from ...failures import BoxError, Failure
from ...host.process import Tail, within
from ...supervisor import records
from ..supervisor_client import SupervisorClient
from .provider import Stream

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 10
LATE_SECONDS = 1.0
"""The box answers every write at once. If the answer takes longer than this, the agents' clocks stop."""
SILENT_SECONDS = 20
"""If the answer takes longer than this, the stream counts as dropped."""
PATIENCE_SECONDS = 90
"""How long new streams are tried. It is well below `records.ABANDONED_SECONDS`."""
JOIN_SECONDS = 0.002
"""A write costs a request, and delays the next by a round trip. So frames that come this close together share one."""
CLOSE_SECONDS = 2
FULL_BYTES = 2**20
MAX_BACKLOG_BYTES = 512 * 2**20


class _DidNotAttach(Exception):
    """The program that should have connected the stream to the relay has exited. The argument is its output."""


class _Invalid(Exception):
    """The box sent something that is not a record."""


class Link:
    def __init__(
        self, attach: Callable[[bool], Awaitable[Stream]], why_gone: Callable[[], Awaitable[str | None]]
    ) -> None:
        """`attach` opens a stream, and is told whether it may start the relay. `why_gone` asks the provider."""
        self.supervisor = SupervisorClient(self._add)
        self.clocks: list[AgentClock] = []
        self.denial: Failure | None = None
        """Set if the link was lost because the provider refuses streams."""
        self._attach, self._why_gone = attach, why_gone
        self._end, self._token = records.Endpoint(), os.urandom(records.TOKEN_BYTES)
        self._task: asyncio.Task[None] | None = None
        self._has_work = asyncio.Event()
        self._acknowledged = 0
        self._is_closing = self._was_heard = False
        self._silence: asyncio.Timeout | None = None
        self._late: asyncio.TimerHandle | None = None
        self._stopped_clocks: contextlib.ExitStack | None = None

    def open(self) -> None:
        self._task = asyncio.create_task(self._keep_open())

    async def close(self) -> None:
        """Tell the box to end, so that it does even if the request to remove it fails."""
        self._is_closing = True
        self._has_work.set()
        if self._task and not await within(CLOSE_SECONDS, self._task):
            self._task.cancel()
            await asyncio.wait([self._task])

    def _add(self, data: bytes) -> None:
        if self._end.backlog > MAX_BACKLOG_BYTES:
            self.supervisor.mark_lost("takes its input too slowly")
        elif not (self._task and self._task.done()):
            self._end.add(data)
            self._has_work.set()
            self._regulate()

    def _regulate(self) -> None:
        if (is_full := self._end.backlog > FULL_BYTES) != self.supervisor.is_full:
            self.supervisor.set_full(is_full)

    async def _keep_open(self) -> None:
        reason = "was closed"
        try:
            reason = await self._use_streams()
        finally:
            self._end_lateness()
            self.supervisor.mark_lost(reason)

    async def _use_streams(self) -> str:
        """Return why the link has ended."""
        now, pause = asyncio.get_running_loop().time, 0.0
        give_up_at = now() + PATIENCE_SECONDS
        while True:
            self._was_heard, problem = False, None
            try:
                await self._use_stream()
            except _Invalid as error:
                return f"sent an invalid message to the worker ({error})"
            except Exception as error:
                problem = error
            if self._end.closed_because is not None:
                return self._end.closed_because.decode(errors="replace")
            if self._is_closing:
                return "was closed"
            self._stop_clocks()
            with contextlib.suppress(Failure, TimeoutError):
                async with asyncio.timeout(SILENT_SECONDS):
                    if gone := await self._why_gone():
                        return f"is gone: {gone}"
            if isinstance(problem, _DidNotAttach):
                return f"cannot run the supervisor: {problem}"
            if isinstance(problem, Failure) and not isinstance(problem, BoxError):
                self.denial = problem
                return f"cannot be reached: {problem}"
            if self._was_heard:
                give_up_at, pause = now() + PATIENCE_SECONDS, 0.0
            if now() > give_up_at:
                return f"could not be reached for {PATIENCE_SECONDS} s: {problem!r}"
            log.info("The stream to a box dropped, and is opened again: %r", problem)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.2, 3)

    async def _use_stream(self) -> None:
        async with asyncio.timeout(3 * SILENT_SECONDS):
            stream = await self._attach(not self._end.received)
        self._end.begin_stream()
        halves = []
        try:
            async with asyncio.timeout(None) as self._silence:
                halves = [asyncio.create_task(self._read(stream)), asyncio.create_task(self._write(stream))]
                await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
                # A write fails when the program has exited, and only its output says why.
                await within(LATE_SECONDS, halves[0])
                next(half for half in halves if half.done()).result()
        finally:
            self._silence = None
            for half in halves:
                half.cancel()
            await asyncio.gather(*halves, return_exceptions=True)
            with contextlib.suppress(Exception):
                await stream.close()

    async def _read(self, stream: Stream) -> None:
        before, start = Tail(2000), b""
        while records.GREETING not in start:
            if not (data := await stream.read()):
                said = str(before).strip()
                raise _DidNotAttach(said) if said else EOFError()
            before(data)
            start = start[-len(records.GREETING) :] + data
        self._receive(start.partition(records.GREETING)[2])
        del before, start
        while self._end.closed_because is None:
            if not (data := await stream.read()):
                raise EOFError
            self._receive(data)

    def _receive(self, data: bytes) -> None:
        self._was_heard = True
        self._end_lateness()
        if self._silence and not self._silence.expired():
            self._silence.reschedule(None)
        try:
            fresh = self._end.feed(data)
        except ValueError as error:
            raise _Invalid(error) from None
        self.supervisor.receive(fresh)
        self._regulate()
        if self._end.sendable or self._end.received - self._acknowledged > records.WINDOW_BYTES // 4:
            self._has_work.set()

    async def _write(self, stream: Stream) -> None:
        opening = self._token
        while not self._is_closing:
            self._has_work.clear()
            self._acknowledged = self._end.received
            self._expect_answer()
            await stream.write(opening + self._end.next_record(self._acknowledged))
            opening = b""
            if not self._end.sendable:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await self._has_work.wait()
                await asyncio.sleep(JOIN_SECONDS)
        await stream.write(opening + records.closing_record(b""))

    def _expect_answer(self) -> None:
        loop = asyncio.get_running_loop()
        if self._silence and self._silence.when() is None:
            self._silence.reschedule(loop.time() + SILENT_SECONDS)
        self._late = self._late or loop.call_later(LATE_SECONDS, self._stop_clocks)

    def _stop_clocks(self) -> None:
        if not self._stopped_clocks:
            self._stopped_clocks = contextlib.ExitStack()
            for clock in self.clocks:
                clock.give_back(LATE_SECONDS)
                self._stopped_clocks.enter_context(clock.paused())

    def _end_lateness(self) -> None:
        if self._late:
            self._late.cancel()
        if self._stopped_clocks:
            self._stopped_clocks.close()
        self._late = self._stopped_clocks = None
