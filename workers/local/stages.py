"""Starts and stops the workers of one `run`."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Sequence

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
        self,
        store: Store,
        url: str | None,
        configs: Sequence[WireRunConfig],
        out: Files,
        workers: int,
        warn: OnNote | None,
    ) -> None:
        """`warn` is given if Redis ends with the run. It is told of finished work that has not been stored by then."""
        self._warn = warn
        self._store, self._url, self._runs = store, url, [config.name for config in configs]
        self._only, queues = ",".join(self._runs), list(dict.fromkeys(config.queue for config in configs))
        # A session worker takes one queue, and a sweep's runs may name several.
        workers = max(min(workers, configs[0].concurrency), len(queues))
        (queue, own), *self._shares = [
            (queues[index % len(queues)], (configs[0].concurrency + index) // workers or 1) for index in range(workers)
        ]
        self._session = SessionWorker(SessionClient(store, queue, LEASE, self._only), own)
        self._scorer = ScorerWorker(ScorerClient(store, LEASE, self._only))
        self._sink = SinkWorker(SinkClient(store, LEASE, self._only), out, *([_IN_OWN_REDIS] if warn else []))
        self._scorer.next_stage, self._session.next_stage = self._sink, self._scorer
        self._children: list[Process] = []

    async def start(self) -> "list[asyncio.Task[None]]":
        """Start the workers and return their tasks. A task ends before `stop` only if something went wrong."""
        self._tasks = [asyncio.create_task(worker.run()) for worker in (self._session, self._scorer, self._sink)]
        for queue, share in self._shares:
            self._children.append(await self._spawn_session_worker(queue, share))
        return self._tasks

    async def stop(self) -> None:
        """Stop the agents without recording results for them, then wait for finished rollouts to reach the disk.

        If this call is cancelled, it skips that wait but still stops every worker.
        """
        try:
            await uninterrupted(self._stop_sessions())
            if (left := await self._flush(1)) and self._warn:
                waiting = f"Waiting for {sum(run.completed + run.unwritten for run in left)} finished rollouts"
                self._warn(f"{waiting} to be scored and stored. Another Ctrl-C drops those that are not scored.")
            left = left and await self._flush(FLUSH_SECONDS - 1)
            problems = [(run, problem) for run in left if self._warn and (problem := await self._set_aside(run))]
            if problems and self._warn:
                self._warn(
                    f"{sum(run.unwritten for run, _ in problems)} results can be neither stored nor set aside "
                    f"({problems[0][1]}). They are lost unless that is mended within {LAST_CHANCE_SECONDS} s, or at "
                    "once on Ctrl-C."
                )
                await self._flush(LAST_CHANCE_SECONDS)
        finally:
            await uninterrupted(self._stop_scorer_and_sink())

    async def _statuses(self) -> list[RunStatus]:
        return [status for run in self._runs if (status := await find_run(self._store, run))]

    async def _flush(self, seconds: float) -> list[RunStatus]:
        """Wait for the finished rollouts to be stored. Return the runs of which some are still not."""
        left: list[RunStatus] = []
        with contextlib.suppress(TimeoutError, UsageError):
            async with asyncio.timeout(seconds):
                while left := [it for it in await self._statuses() if it.completed + it.unwritten and not it.parked]:
                    await asyncio.sleep(0.05)
        return left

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
            if self._warn:
                for status in await self._statuses():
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

    async def _spawn_session_worker(self, queue: str, concurrency: int) -> Process:
        options = {"concurrency": concurrency, "queue": queue, "run": self._only, "lease": LEASE}
        argv = [sys.executable, "-P", "-m", COMMAND_MODULE, "worker", "session", "--supervised", "--log-level=error"]
        argv += [f"--{name}={value}" for name, value in options.items()]
        output = Tail(2000)
        child = await Process.spawn(argv, {**os.environ, "REDIS_URL": self._url or ""}, None, output, output)

        def on_exit(exited: "asyncio.Future[int]") -> None:
            if exited.result():
                log.warning("A session worker %s; the others continue. %s", describe_exit(exited.result()), output)

        child.exited.add_done_callback(on_exit)
        return child
