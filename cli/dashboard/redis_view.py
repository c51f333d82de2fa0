"""What one Redis last said of its runs and workers. A Redis that is down or frozen does not hold up the pages."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from ...configs.errors import UsageError
from ...pipeline.redis.specs import fetch_spec
from ...pipeline.redis.status import RunStatus, WorkerInfo, find_run, list_runs, list_workers
from ...pipeline.redis.store import RedisAway, Store
from ...schemas.job import RunSpec

T = TypeVar("T")
ANSWER_SECONDS = 4
RECOVERY_SECONDS = 0.2
"""How long a page waits to see whether a Redis that was away is back."""


class RedisView:
    def __init__(self, store: Store, is_private: bool = False) -> None:
        self.store, self._is_private = store, is_private
        self.runs: list[RunStatus] = []
        self.workers: list[WorkerInfo] = []
        self.outage = ""
        """Why Redis cannot be read, with the remedy. `runs` is then as it was before."""
        self.problems: list[str] = []
        """Why single runs cannot be read."""
        self.has_ended = False
        """Whether this is a private Redis, and has gone with its run."""
        self._specs: dict[str, RunSpec] = {}
        self._asking: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        ended, _ = await asyncio.wait([self._asking], timeout=RECOVERY_SECONDS if self.outage else None)
        for task in ended:
            task.result()

    async def spec(self, status: RunStatus) -> RunSpec | None:
        """Return the run's spec, or None if it has gone or cannot be read."""
        try:
            if not self.outage and (spec := await self._answer(fetch_spec(self.store, status.name, status.uid))):
                self._specs[status.uid] = spec
        except (UsageError, OSError) as problem:
            self.problems.append(str(problem))
        return self._specs.get(status.uid)

    async def close(self) -> None:
        if self._asking and self._asking.cancel():
            await asyncio.wait([self._asking])
        await self.store.close()

    async def _ask(self) -> None:
        try:
            workers, runs, problems = await self._answer(list_workers(self.store)), [], []
            for name in await self._answer(list_runs(self.store)):
                try:
                    runs += filter(None, [await self._answer(find_run(self.store, name))])
                except RedisAway:
                    raise
                except UsageError as problem:
                    problems.append(str(problem))
        except (UsageError, OSError) as problem:
            self.has_ended = self._is_private and not isinstance(problem, _Silent)
            self.workers, self.outage = [], str(problem)
            return
        self.runs, self.workers, self.problems, self.outage, self.has_ended = runs, workers, problems, "", False
        self._specs = {run.uid: self._specs[run.uid] for run in runs if run.uid in self._specs}

    async def _answer(self, request: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await request
        except TimeoutError:
            suspect = "`rollstream run` is not suspended" if self._is_private else "it is not frozen or overloaded"
            silence = f"Redis at {self.store.label} has not answered for {ANSWER_SECONDS} s"
            raise _Silent(f"{silence}; check that {suspect}") from None


class _Silent(RedisAway):
    """Redis has neither answered nor refused."""
