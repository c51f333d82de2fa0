"""Keeps one run of a mixture busy: submits its tasks, reads its groups, and replaces those that are of no use."""

import asyncio
import contextlib
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator

from ...configs.errors import UsageError
from ...schemas.trace import WireTrace
from .feed import AsyncFeed
from .group_options import SubmitOptions
from .groups import Group
from .run import AsyncRun, TaskSource
from .staleness import is_stale

MOST_USELESS_GROUPS = 1000
"""After this many more than it wants, with none given, a supply stops instead of going on for ever."""


def _sampled_by(item: Group | WireTrace) -> str:
    return f"its versions, {item.policy_versions}, do not fit the trainer's; check the version that the server reports"


class _Feed(AsyncFeed):
    supply: "Supply"

    def _note_skipped(self, item: Group | WireTrace) -> None:
        self.supply.note_over(item.id, _sampled_by(item))

    async def skip_as_stale(self, groups: list[Group]) -> None:
        await self._acknowledge_given([id(group) for group in groups], stale=len(groups))
        self.stale += len(groups)


class Supply:
    def __init__(
        self,
        run: AsyncRun,
        feed: str,
        redis: str | None,
        max_staleness: int,
        drop_equal: bool,
        changed: asyncio.Event,
    ) -> None:
        """`changed` is set whenever `ready` grows, or the supply has ended or failed."""
        self.run, self.feed = run, _Feed(run.name, feed, redis=redis, max_staleness=max_staleness)
        self.feed.supply = self
        self.ready: deque[Group] = deque()
        self.equal = 0
        """How many groups were dropped because their rewards were all equal."""
        self._drop_equal, self._changed = drop_equal, changed
        self._wanted, self._version = 0, 0
        self._unfinished: set[str] = set()
        self._useless, self._why_useless = 0, ""
        self._has_tasks, self._has_room, self._is_started = True, asyncio.Event(), asyncio.Event()
        self._work: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self, tasks: Iterator[TaskSource], options: SubmitOptions) -> AsyncIterator[None]:
        async with self.feed:
            self._work = [asyncio.create_task(it) for it in (self._submit(tasks, options), self._read())]
            for task in self._work:
                task.add_done_callback(lambda _: self._changed.set())
            try:
                yield
            finally:
                for task in self._work:
                    task.cancel()
                await asyncio.gather(*self._work, return_exceptions=True)

    @property
    def has_ended(self) -> bool:
        """Whether no more groups will join `ready`. Raises what stopped the submitting or the reading, if anything."""
        for task in self._work:
            if task.done():
                task.result()
        if self._useless >= MOST_USELESS_GROUPS + self._wanted:
            raise UsageError(
                f"run {self.run.name!r} has made {self._useless} groups of no use since its last batch. "
                f"The last was dropped because {self._why_useless}"
            )
        return self.feed.ended or not (self._has_tasks or self._unfinished)

    def want(self, groups: int, policy_version: int) -> None:
        """Keep that many groups either running or ready."""
        self._wanted, self._version = groups, policy_version
        self._is_started.set()
        self._has_room.set()

    def take(self, count: int) -> list[Group]:
        self._useless = 0
        return [self.ready.popleft() for _ in range(min(count, len(self.ready)))]

    def note_over(self, group_id: str, why_useless: str = "") -> None:
        self._unfinished.discard(group_id)
        if why_useless:
            self._useless, self._why_useless = self._useless + 1, why_useless
        self._has_room.set()
        self._changed.set()

    async def skip_unfit(self, policy_version: int) -> None:
        """Skip the ready groups that are stale by now, or that are from a later step than the trainer's."""
        unfit = [
            group
            for group in self.ready
            if is_stale(group, policy_version, self.feed.max_staleness)
            or max(group.policy_versions or [policy_version]) > policy_version
        ]
        for group in unfit:
            self.ready.remove(group)
            self.note_over(group.id, _sampled_by(group))
        if unfit:
            await self.feed.skip_as_stale(unfit)

    async def cancel_unfinished(self) -> None:
        groups, self._unfinished = self._unfinished, set()
        await asyncio.gather(*map(self.run.cancel, groups))

    async def rewind(self, policy_version: int) -> None:
        self._wanted = 0
        await self.run.rewind(policy_version)
        self._unfinished.clear()
        self.ready.clear()
        await self.feed.ack()

    async def _submit(self, tasks: Iterator[TaskSource], options: SubmitOptions) -> None:
        while True:
            while len(self._unfinished) + len(self.ready) >= self._wanted:
                self._has_room.clear()
                await self._has_room.wait()
            if (task := next(tasks, None)) is None:
                self._has_tasks = False
                return
            self._unfinished.add(group := uuid.uuid4().hex)
            await self.run.submit(task, group=group, policy_version=self._version, **options)

    async def _read(self) -> None:
        # What an earlier trainer left is not read until this one has had the chance to rewind.
        await self._is_started.wait()
        while groups := await self.feed.groups():
            [group] = groups
            if any(trace.status == "cancelled" for trace in group.traces):
                await self.feed.ack(groups)
                self.note_over(group.id)
            elif self._drop_equal and len({trace.reward for trace in group.traces} - {None}) < 2:
                await self.feed.ack(groups)
                self.equal += 1
                self.note_over(group.id, "its rewards were all equal; check the reward, or leave out drop_equal")
            else:
                self.ready.append(group)
                self.note_over(group.id)
