"""A fed run: one to which a program, such as a trainer, submits groups for as long as it needs."""

import asyncio
import contextlib
import uuid
from collections.abc import Mapping
from typing import Any, Self

from ...configs.base import check_name
from ...configs.errors import UsageError
from ...configs.loading import ConfigSource
from .. import producer
from ..redis.control import drop_feed
from ..redis.producer_client import ProducerClient
from ..redis.status import get_run
from ..redis.store import connect
from ..tasks.checks import check_image
from .feed import AsyncFeed
from .reward_check import check_rewards


class AsyncRun:
    """A run that this program submits groups to. Use it with `async with`.

    Leaving the block closes the run. After an exception the run stays open, so that the program can continue it when it
    restarts.
    """

    def __init__(self, config: ConfigSource, *, redis: str | None = None, fresh: bool = False) -> None:
        self._plan = producer.Plan.load(config, fed=True)
        self._url, self._fresh = redis, fresh
        self._resources = contextlib.AsyncExitStack()
        self.name, self.group_size = self._plan.config.name, self._plan.config.rollouts

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(check_rewards, self._plan.spec)
        async with contextlib.AsyncExitStack() as resources:
            self._store = await resources.enter_async_context(connect(self._url))
            self._store.patient = True
            await producer.open_fed(self._store, self._plan, self._fresh)
            self._client = ProducerClient(self._store, self.name, self._plan.spec.uid)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, problem: object, *_: object) -> None:
        async with self._resources:
            if not problem:
                await self.close()

    async def submit(
        self, task: str | Mapping[str, Any], *, group: str | None = None, policy_version: int | None = None
    ) -> str:
        """Submit a prompt or a row as one group of `rollouts` rollouts, and return the group's id.

        If the run has already seen that id, nothing is added.
        """
        group = uuid.uuid4().hex if group is None else check_name(group, "a group's id")
        if policy_version is not None and type(policy_version) is not int:
            raise UsageError(f"policy_version must be an int, such as the trainer's step, not {policy_version!r}")
        try:
            built = self._plan.tasks.from_memory(task)
        except ValueError as error:
            raise UsageError(f"the task of group {group!r}: {error}") from None
        check_image(built, self._plan.config)
        built.policy_version = policy_version
        if (refusal := await self._client.add_group(group, built)) is not None:
            raise UsageError(f"run {self.name!r} takes no more groups. {refusal}")
        return group

    async def cancel(self, group: str) -> None:
        """Stop the group's agents, and record as cancelled those of its rollouts that have no result."""
        await self._client.cancel_group(check_name(group, "a group's id"))

    async def close(self, *, wait: bool = False) -> None:
        """Stop accepting groups.

        Those already submitted still run. With `wait`, return only when all their results are on disk.
        """
        await self._client.close()
        while wait and not (status := await get_run(self._store, self.name)).done:
            if status.parked:
                raise UsageError(f"run {self.name!r} has stopped; open it again to go on. {status.halt}")
            await asyncio.sleep(0.1)

    async def status(self) -> dict[str, Any]:
        """Return the counts that `rollstream status --json` prints."""
        return (await get_run(self._store, self.name)).counts()

    def feed(self, name: str, **options: Any) -> AsyncFeed:
        return AsyncFeed(self.name, name, redis=self._url, **options)

    async def drop_feed(self, name: str) -> None:
        """Delete a feed whose reader will not come back, so that the run stops keeping results for it."""
        await drop_feed(self._store, self.name, name)
