"""Starts and stops the workers of one `run`."""

import asyncio
import contextlib
import logging
import os
import sys

from ...configs.errors import UsageError
from ...configs.run import WireRunConfig
from ...pipeline.files.base import Files
from ...pipeline.redis.clients import ScorerClient, SessionClient, SinkClient
from ...pipeline.redis.progress import OnNote
from ...pipeline.redis.status import RunStatus, find_run
from ...pipeline.redis.store import Store
from ..host.process import Process, Tail, describe_exit, uninterrupted
from ..scorer.worker import ScorerWorker
from ..session.worker import SessionWorker
from ..sink.worker import SinkWorker
from .unsaved import set_aside, unsaved_folder

log = logging.getLogger(__name__)

COMMAND_MODULE = "rollstream.cli"
# Shorter than a fleet's lease, because after `run` is killed, a resume on a shared Redis has to wait this long.
LEASE = 10
FLUSH_SECONDS = 10
LAST_CHANCE_SECONDS = 40
_IN_OWN_REDIS = "The results wait in this run's own Redis. Ctrl-C sets them aside, but a kill loses them"


class LocalStages:
    def __init__(
        self, store: Store, url: str | None, config: WireRunConfig, out: Files, workers: int, warn: OnNote | None
    ) -> None:
        """`warn` is given if Redis ends with the run. It is told of finished work that has not been stored by then."""
        self._warn = warn
        self._store, self._url, self._config = store, url, config
        workers = min(workers, config.concurrency)
        own, *self._shares = [(config.concurrency + index) // workers for index in range(workers)]
        self._session = SessionWorker(SessionClient(store, config.queue, LEASE, config.name), own)
        self._scorer = ScorerWorker(ScorerClient(store, LEASE, config.name))
        self._sink = SinkWorker(SinkClient(store, LEASE, config.name), out, *([_IN_OWN_REDIS] if warn else []))
        self._scorer.next_stage, self._session.next_stage = self._sink, self._scorer
        self._children: list[Process] = []

    async def start(self) -> "list[asyncio.Task[None]]":
        """Start the workers and return their tasks. A task ends before `stop` only if something went wrong."""
        self._tasks = [asyncio.create_task(worker.run()) for worker in (self._session, self._scorer, self._sink)]
        for share in self._shares:
            self._children.append(await self._spawn_session_worker(share))
        return self._tasks

    async def stop(self) -> None:
        """Stop the agents without recording results for them, then wait for finished rollouts to reach the disk.

        If this call is cancelled, it skips that wait but still stops every worker.
        """
        try:
            await uninterrupted(self._stop_sessions())
            if (left := await self._flush(1)) and self._warn:
                waiting = f"Waiting for {left.completed + left.unwritten} finished rollouts to be scored and stored"
                self._warn(f"{waiting}. Another Ctrl-C drops those that are not scored.")
            left = left and await self._flush(FLUSH_SECONDS - 1)
            if left and self._warn and (problem := await self._set_aside(left)):
                self._warn(
                    f"{left.unwritten} results can be neither stored nor set aside ({problem}). They are lost unless "
                    f"that is mended within {LAST_CHANCE_SECONDS} s, or at once on Ctrl-C."
                )
                await self._flush(LAST_CHANCE_SECONDS)
        finally:
            await uninterrupted(self._stop_scorer_and_sink())

    async def _flush(self, seconds: float) -> RunStatus | None:
        """Wait for the finished rollouts to be stored. Return the run's status if some are still not."""
        status = None
        with contextlib.suppress(TimeoutError, UsageError):
            async with asyncio.timeout(seconds):
                while (status := await find_run(self._store, self._config.name)) and not status.parked:
                    if not status.completed + status.unwritten:
                        break
                    await asyncio.sleep(0.05)
                return None
        return status

    async def _set_aside(self, status: RunStatus) -> Exception | None:
        try:
            return await set_aside(self._store, status) if status.unwritten else None
        except (OSError, UsageError) as problem:
            return problem

    async def _stop_scorer_and_sink(self) -> None:
        # The sink goes last, because it saves what the others have spent.
        self._scorer.stop(0)
        await asyncio.wait(self._tasks[:2])
        self._sink.stop(0)
        await asyncio.wait(self._tasks)
        with contextlib.suppress(UsageError):
            if self._warn and (status := await find_run(self._store, self._config.name)):
                await self._tell_what_is_left(status, self._warn)

    async def _tell_what_is_left(self, status: RunStatus, warn: OnNote) -> None:
        if problem := await self._set_aside(status):
            warn(f"{status.unwritten} results could not be stored ({problem}), and will run again on a resume.")
        elif status.unwritten:
            place = unsaved_folder(status.uid)
            warn(f"{status.unwritten} results could not be stored. They are kept in {place}, and a resume stores them.")
        if status.completed and not status.stop:
            warn(f"{status.completed} finished rollouts were not scored, and will run again on a resume.")

    async def _stop_sessions(self) -> None:
        self._session.stop(0)
        await asyncio.gather(asyncio.wait(self._tasks[:1]), *(child.stop(FLUSH_SECONDS) for child in self._children))
        for child in self._children:
            await child.close()

    async def _spawn_session_worker(self, concurrency: int) -> Process:
        options = {"concurrency": concurrency, "queue": self._config.queue, "run": self._config.name, "lease": LEASE}
        argv = [sys.executable, "-P", "-m", COMMAND_MODULE, "worker", "session", "--supervised", "--log-level=error"]
        argv += [f"--{name}={value}" for name, value in options.items()]
        output = Tail(2000)
        child = await Process.spawn(argv, {**os.environ, "REDIS_URL": self._url or ""}, None, output, output)

        def on_exit(exited: "asyncio.Future[int]") -> None:
            if exited.result():
                log.warning("A session worker %s; the others continue. %s", describe_exit(exited.result()), output)

        child.exited.add_done_callback(on_exit)
        return child
