"""Two session workers, a scorer and a sink on this event loop, against a real Redis and a Service."""

import asyncio
import contextlib

from rollstream.configs import load_config
from rollstream.pipeline.producer import Plan, submit
from rollstream.pipeline.redis.clients import ScorerClient, SessionClient, SinkClient
from rollstream.pipeline.redis.control import set_paused
from rollstream.pipeline.redis.status import get_run
from rollstream.pipeline.results.folder import RunFolder
from rollstream.pipeline.results.report import Report
from rollstream.workers.scorer.worker import ScorerWorker
from rollstream.workers.session.worker import SessionWorker
from rollstream.workers.sink.worker import SinkWorker

from .project import merge
from .world import eventually


class Workers:
    def __init__(self, store, project, service):
        self.store, self.project, self.service = store, project, service
        self.sessions = [SessionWorker(SessionClient(store, "rollouts"), 6) for _ in range(2)]
        self.scorer = ScorerWorker(ScorerClient(store))
        self._all = [*self.sessions, self.scorer, SinkWorker(SinkClient(store), project.path / "runs")]

    @contextlib.asynccontextmanager
    async def running(self):
        tasks = [asyncio.create_task(worker.run()) for worker in self._all]
        try:
            yield self
        finally:
            for worker in self._all:
                worker.stop(0)
            await asyncio.gather(*tasks)

    async def submit(self, tasks, name="run", client=None, agent=None, **config):
        """The seat has no retries, so that a lost attempt shows as an error."""
        seat = merge(self.service.seat(**client or {}) | {"retries": {"max_retries": 0}}, agent or {})
        path = self.project.config(tasks, name, seat, **config)
        await submit(self.store, Plan(load_config(path), path.parent))

    async def pause(self, name="run"):
        """Pause the run, and wait until the workers know."""
        await set_paused(self.store, name, True)
        callers = filter(None, (worker.model_calls for worker in (*self.sessions, self.scorer)))
        accounts = [account for calls in callers for account in calls._accounts.values() if account._run == name]
        await eventually(lambda: all(account.state.is_paused or account.state.stop for account in accounts))

    async def status(self, name="run"):
        return await get_run(self.store, name)

    async def until(self, condition, name="run"):
        """Wait until the run's status meets the condition, and return that status."""
        seen = []

        async def holds():
            seen[:] = [await self.status(name)]
            return condition(seen[0])

        await eventually(holds)
        return seen[0]

    async def results(self, name="run"):
        """Wait until the run is over. Return each rollout's reward, or else its error, and its number of attempts."""
        await self.until(lambda status: status.is_over, name)
        return [
            (trace["errors"][-1]["type"] if trace["reward"] is None else trace["reward"], trace["rollout"]["attempt"])
            for _, trace in sorted(self.project.traces(name).items())
        ]

    def cost(self, name="run"):
        return Report(RunFolder(self.project.path / "runs" / name)).figures()["cost"]
