"""Pulls and builds the images of a run's next tasks, while the rollouts before them run."""

import asyncio
import contextlib
import logging

from ...configs.env import PRIMARY
from ...configs.runtime import ImageConfig
from ...pipeline.redis.clients import SessionClient
from ...pipeline.redis.status import list_workers
from ...schemas.encoding import decode
from ...schemas.job import RunSpec
from ...schemas.task import Task
from ..host import disk
from ..rollout.agent import BaseAgent
from ..rollout.box_plan import plan_box
from ..rollout.harbor.plans import verifier_plans

log = logging.getLogger(__name__)

TASKS_AHEAD = 8
AT_ONCE = 2
"""This is below `images.FETCHES_AT_ONCE`, so that a rollout which needs its image now does not wait behind these."""


class Prefetcher:
    def __init__(self, client: SessionClient) -> None:
        self._client = client
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._working: dict[str, asyncio.Task[None]] = {}
        self._seen: set[str] = set()
        """The ids, each after its run's uid, of the coming groups that need no more work."""

    def look_ahead(self, spec: RunSpec, task: Task) -> None:
        """Call it when one of the run's rollouts starts. It does nothing unless the tasks have their own images."""
        if (task.info.data.image or task.harbor) and spec.uid not in self._working:
            with contextlib.suppress(ValueError):  # The rollout itself reports a seat that cannot be built.
                if isinstance(spec.strict_seats[PRIMARY].runtime, ImageConfig):
                    self._working[spec.uid] = work = asyncio.create_task(self._serve(spec))
                    work.add_done_callback(lambda _: self._working.pop(spec.uid))

    async def close(self) -> None:
        for work in self._working.values():
            work.cancel()
        await asyncio.gather(*self._working.values(), return_exceptions=True)

    async def _serve(self, spec: RunSpec) -> None:
        try:
            while await self._is_worthwhile(spec) and (groups := await self._next_groups(spec)):
                async with asyncio.TaskGroup() as fetches:
                    for group in groups:
                        fetches.create_task(self._fetch(spec, group))
        except Exception as error:
            log.info("Cannot look ahead for images: %s", error, extra={"run": spec.name})

    async def _is_worthwhile(self, spec: RunSpec) -> bool:
        """On a fleet with many more hosts than a task has rollouts, most images that a host fetched would go unused."""
        workers = [it for it in await list_workers(self._client.store) if it.queue == self._client.queue]
        return len({worker.host for worker in workers}) <= 2 * spec.config.rollouts and disk.has_room()

    async def _next_groups(self, spec: RunSpec) -> list[str]:
        groups = await self._client.coming_groups(spec.name, spec.uid, TASKS_AHEAD * spec.config.rollouts)
        new = [group for group in groups if f"{spec.uid} {group}" not in self._seen][: 2 * AT_ONCE]
        self._seen = set() if len(self._seen) > 100_000 else self._seen
        self._seen.update(f"{spec.uid} {group}" for group in new)
        return new

    async def _fetch(self, spec: RunSpec, group: str) -> None:
        """A failure is left for the task's own rollouts to meet and report."""
        async with self._slots:
            with contextlib.suppress(Exception):
                if stored := await self._client.task_of(spec.name, group):
                    task, taskset = Task.model_validate(decode(stored)), spec.config.taskset
                    agent = BaseAgent(spec.strict_seats[PRIMARY])
                    plan = plan_box(spec, taskset, task, agent.needs(), is_primary=True)
                    for each in (plan, *(verifier_plans(plan, task.harbor, taskset) if task.harbor else ())):
                        await agent.new_box(each).prepare()
