"""Starts and stops the workers of one `run`."""

import asyncio
import contextlib
import logging
import os
import sys
from pathlib import Path

from ...configs.errors import UsageError
from ...configs.run import WireRunConfig
from ...pipeline.redis.clients import ScorerClient, SessionClient, SinkClient
from ...pipeline.redis.status import find_run
from ...pipeline.redis.store import Store
from ..host.process import Process, Tail, describe_exit, uninterrupted
from ..scorer.worker import ScorerWorker
from ..session.worker import SessionWorker
from ..sink.worker import SinkWorker

log = logging.getLogger(__name__)

COMMAND_MODULE = "rollstream.cli"
# Shorter than a fleet's lease, because after `run` is killed, a resume on a shared Redis has to wait this long.
LEASE = 10
FLUSH_SECONDS = 10


class LocalStages:
    def __init__(self, store: Store, url: str | None, config: WireRunConfig, out: Path, workers: int) -> None:
        self._store, self._url, self._config = store, url, config
        workers = min(workers, config.concurrency)
        own, *self._shares = [(config.concurrency + index) // workers for index in range(workers)]
        self._session = SessionWorker(SessionClient(store, config.queue, LEASE, config.name), own)
        self._scorer = ScorerWorker(ScorerClient(store, LEASE, config.name))
        self._sink = SinkWorker(SinkClient(store, LEASE, config.name), out)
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
            with contextlib.suppress(TimeoutError, UsageError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    while await self._has_unwritten_results():
                        await asyncio.sleep(0.05)
        finally:
            await uninterrupted(self._stop_scorer_and_sink())

    async def _stop_scorer_and_sink(self) -> None:
        # The sink goes last, because it saves what the others have spent.
        self._scorer.stop(0)
        await asyncio.wait(self._tasks[:2])
        self._sink.stop(0)
        await asyncio.wait(self._tasks)

    async def _stop_sessions(self) -> None:
        self._session.stop(0)
        await asyncio.gather(asyncio.wait(self._tasks[:1]), *(child.stop(FLUSH_SECONDS) for child in self._children))
        for child in self._children:
            await child.close()

    async def _has_unwritten_results(self) -> bool:
        status = await find_run(self._store, self._config.name)
        return bool(status and not status.parked and status.completed + status.unwritten)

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
