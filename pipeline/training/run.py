"""A fed run: one to which programs, such as a trainer's processes, submit groups for as long as they need."""

import asyncio
import contextlib
import functools
import secrets
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from ...configs.base import check_name
from ...configs.errors import UsageError
from ...configs.loading import ConfigSource
from ...schemas.episode import WireEpisode
from ...schemas.task import Task
from .. import producer
from ..redis.control import drop_feed, set_paused, wait_for_workers
from ..redis.groups_client import GroupsClient
from ..redis.status import RunStatus, get_run
from ..redis.store import RedisAway, connect
from ..tasks.checks import check_image
from .feed import AsyncFeed
from .group_options import GroupOptions, Scheduling, SubmitOptions, check_options, check_version, seat_changes
from .recovery import Recovery
from .replies import Replies
from .reward_check import check_rewards

WITHDRAW_SECONDS = 10

TaskSource = str | Mapping[str, Any] | Task
"""A prompt, a row, the name of a Harbor task, or an item of `AsyncRun.tasks`."""


class AsyncRun:
    """A run that this program submits groups to. Use it with `async with`. Many programs may have one run open.

    The run closes when the last of them leaves the block. After an exception it stays open, so that the program can
    continue it when it restarts.
    """

    def __init__(self, config: ConfigSource, *, redis: str | None = None, fresh: bool = False) -> None:
        self._plan = producer.Plan.load(config, fed=True)
        self._url, self._fresh = redis, fresh
        self._resources = contextlib.AsyncExitStack()
        self.name, self.group_size = self._plan.config.name, self._plan.config.rollouts

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(check_rewards, self._plan.spec)
        async with contextlib.AsyncExitStack() as resources:
            self._store, client_id = await resources.enter_async_context(connect(self._url)), secrets.token_hex(8)
            self._store.patient = True
            await producer.open_fed(self._store, self._plan, self._fresh, client_id)
            await producer.wait_for_check(self._store, self.name)
            self._client = GroupsClient(self._store, self.name, self._plan.spec.uid, client_id)
            self._replies = Replies(self.name, self._client)
            reopen = functools.partial(producer.reopen_fed, self._store, self._plan, client_id)
            self._recovery = Recovery(self.name, self._client, reopen, self._replies.groups, self._replies.fail)
            await self._recovery.catch_up()
            self._keeping_up = asyncio.create_task(self._recovery.keep_up())
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, problem: object, *_: object) -> None:
        async with self._resources:
            awaited = list(self._replies.groups)
            self._keeping_up.cancel()
            await asyncio.wait([self._keeping_up])
            await self._replies.close()
            # An exception, which may be a Ctrl-C, must not wait for Redis.
            self._store.patient = not problem
            with contextlib.suppress(RedisAway):
                if not problem:
                    await self._recovery.catch_up()
                for group in awaited:
                    await self._client.cancel_group(group)
                await self._client.leave(has_failed=bool(problem))

    def tasks(self) -> Iterator[Task]:
        """Read the tasks of the config's `taskset.path`, to submit them."""
        if not self._plan.config.taskset.path:
            raise UsageError(f"run {self.name!r} has no tasks of its own; set taskset.path, or give the tasks")
        return iter(self._plan.tasks)

    async def submit(
        self,
        task: TaskSource,
        *,
        group: str | None = None,
        policy_version: int | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Submit a prompt or a row as one group of rollouts, and return the group's id.

        If the run has already seen that id, nothing is added.
        """
        group = uuid.uuid4().hex if group is None else check_name(group, "a group's id")
        await self._add(group, self._build(group, task, {**options, "policy_version": policy_version}), options)
        return group

    async def rollout(
        self,
        task: TaskSource,
        base_url: str | Sequence[str] | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        policy_version: int | None = None,
        **options: Unpack[Scheduling],
    ) -> WireEpisode:
        """Run one rollout and return its episode, also if it failed. Cancelling the call cancels the rollout."""
        episodes = await self.rollouts(
            task,
            base_url=base_url,
            model=model,
            sampling=sampling,
            policy_version=policy_version,
            group_size=1,
            **options,
        )
        return episodes[0]

    async def rollouts(self, task: TaskSource, **options: Unpack[GroupOptions]) -> list[WireEpisode]:
        """Like `rollout`, for a whole group."""
        built = self._build(group := uuid.uuid4().hex, task, options)
        with self._replies.expect(group, built.group_size or self.group_size) as episodes:
            # If this request were cut short, it could reach Redis after the cancellation.
            adding = asyncio.create_task(self._add(group, built, options, client=self._client.id))
            try:
                await asyncio.shield(adding)
                return await episodes
            except asyncio.CancelledError:
                await self._withdraw(group, adding)
                raise

    async def cancel(self, group: str) -> None:
        """Stop the group's agents, and record as cancelled those of its rollouts that have no result."""
        self._recovery.note_cancelled(check_name(group, "a group's id"))
        await self._client.cancel_group(group)

    async def pause(self, *, abort: bool = False, timeout: float | None = None) -> None:
        """Hold the run's model calls, and return when none is in flight on any worker.

        With `abort`, calls in flight are dropped, and are made again after `unpause`. At the timeout this raises
        TimeoutError, and the run stays paused.
        """
        async with self._controlling():
            before = await set_paused(self._store, self.name, True, abort)
        await self._wait_for_workers(before, timeout)

    async def unpause(self, policy_version: int | None = None) -> None:
        """Release the run's model calls. Later calls are of `policy_version`, unless the server reports its own."""
        check_version(policy_version)
        async with self._controlling():
            before = await set_paused(self._store, self.name, False, policy_version=policy_version)
        # A worker that holds its calls hears of the version before it makes the next. Any other must be waited for.
        if not before.paused and policy_version is not None:
            await self._wait_for_workers(before, None)

    async def rewind(self, policy_version: int) -> None:
        """Go back to the checkpoint of that step, and lift any pause.

        Unfinished groups are cancelled. Feeds skip those, and all that was submitted from that step on or sampled by a
        later version. Every group id may be used again.
        """
        check_version(policy_version, is_required=True)
        async with self._controlling():
            await self._client.rewind(policy_version)
            self._recovery.forget_all()
        await self._wait_for_workers(await get_run(self._store, self.name), None)

    async def close(self, *, wait: bool = False) -> None:
        """Stop accepting groups, from this program and from any other.

        Those already submitted still run. With `wait`, return only when all their results are on disk.
        """
        self._recovery.has_closed = True
        await self._client.close()
        while wait and not (status := await self._status()).done:
            if status.parked:
                raise UsageError(f"run {self.name!r} has stopped; open it again to go on. {status.halt}")
            await asyncio.sleep(0.1)

    async def status(self) -> dict[str, Any]:
        """Return the counts that `rollstream status --json` prints."""
        return (await self._status()).counts()

    def feed(self, name: str, **options: Any) -> AsyncFeed:
        return AsyncFeed(self.name, name, redis=self._url, **options)

    async def drop_feed(self, name: str) -> None:
        """Delete a feed whose reader will not come back, so that the run stops keeping results for it."""
        await drop_feed(self._store, self.name, name)

    async def _status(self) -> RunStatus:
        await self._recovery.catch_up()
        return await get_run(self._store, self.name)

    @contextlib.asynccontextmanager
    async def _controlling(self) -> AsyncIterator[None]:
        """Apply the block to the restored run, and remember its effect in case Redis loses it."""
        await self._recovery.catch_up()
        yield
        await self._recovery.catch_up()

    def _build(self, group: str, task: TaskSource, options: GroupOptions) -> Task:
        check_options(options)
        try:
            built = task if isinstance(task, Task) else self._plan.tasks.from_memory(task)
        except ValueError as error:
            raise UsageError(f"the task of group {group!r}: {error}") from None
        check_image(built, self._plan.config)
        changes = {name: options.get(name) for name in ("policy_version", "group_size")}
        return built.model_copy(update=changes | {"seat": seat_changes(self._plan.config.env.agent, options)})

    async def _add(self, group: str, task: Task, options: Scheduling, client: str | None = None) -> None:
        notes: dict[str, int | str | None] = {name: options.get(name) for name in ("priority", "retry_errors")}
        notes |= {"size": task.group_size, "client": client}
        refusal = await self._recovery.add(lambda: self._client.describe(group, task, notes))
        if refusal is not None:
            raise UsageError(f"run {self.name!r} takes no more groups. {refusal}")

    async def _withdraw(self, group: str, adding: "asyncio.Task[None]") -> None:
        """Cancel a group that may be on its way to Redis. During an outage of Redis, it is left to run."""
        with contextlib.suppress(TimeoutError, UsageError):
            async with asyncio.timeout(WITHDRAW_SECONDS):
                await adding
                await self.cancel(group)

    async def _wait_for_workers(self, status: RunStatus, timeout: float | None) -> None:
        if workers := await wait_for_workers(self._store, status, timeout):
            raise TimeoutError(f"run {self.name!r} is paused, but {', '.join(workers)} may still have calls in flight")
