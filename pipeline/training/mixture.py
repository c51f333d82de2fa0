"""Batches of groups from several runs, in set proportions. The runs are kept busy while the trainer trains."""

import asyncio
import contextlib
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from ...configs.errors import UsageError
from ...configs.loading import ConfigSource
from ...schemas.task import Task
from .group_options import SubmitOptions, check_options, check_version
from .groups import Group
from .run import AsyncRun, TaskSource
from .supply import Supply


@dataclass(frozen=True)
class Source:
    """One run of a mixture."""

    config: ConfigSource
    weight: float = 1
    tasks: Iterable[TaskSource] | None = None
    """Prompts or rows. By default they are the tasks of the config's `taskset.path`, over and over."""
    options: SubmitOptions = field(default_factory=SubmitOptions)
    """Keywords for each `submit`."""


class AsyncMixture:
    """Opens the sources' runs, submits their tasks, and reads the feed `feed` of each. Use it with `async with`."""

    def __init__(
        self,
        sources: Sequence[Source],
        batch_size: int,
        *,
        max_staleness: int = 0,
        oversample: float = 1,
        drop_equal: bool = False,
        feed: str = "trainer",
        redis: str | None = None,
        fresh: bool = False,
    ) -> None:
        _check_settings(sources, batch_size, max_staleness, oversample)
        runs = [AsyncRun(source.config, redis=redis, fresh=fresh) for source in sources]
        if repeated := [name for name, count in Counter(run.name for run in runs).items() if count > 1]:
            raise UsageError(f"two sources are both named {repeated[0]!r}; give each config its own `name`")
        for source, run in zip(sources, runs, strict=True):
            if drop_equal and (source.options.get("group_size") or run.group_size) < 2:
                raise UsageError(f"drop_equal would drop every group of run {run.name!r}; set `rollouts` to 2 or more")
        self.ended = False
        """Whether a source has run out of tasks or was closed, so that the last batch lacked its share."""
        self._sources, self._max_staleness, self._oversample = sources, max_staleness, oversample
        self._changed = asyncio.Event()
        self._supplies = [Supply(run, feed, redis, max_staleness, drop_equal, self._changed) for run in runs]
        self._all_shares = _shares([source.weight for source in sources], batch_size)
        self._coming = deque(next(self._all_shares) for _ in range(max_staleness + 1))
        """For the next batches, how many groups each source gives."""
        self._given: list[tuple[Supply, list[Group]]] = []
        self._version: int | None = None
        self._resources = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as resources:
            for source, supply in zip(self._sources, self._supplies, strict=True):
                run = await resources.enter_async_context(supply.run)
                done = (await run.status())["total"] // (source.options.get("group_size") or run.group_size)
                tasks = _over_and_over(run, done) if source.tasks is None else iter(source.tasks)
                await resources.enter_async_context(supply.running(tasks, source.options))
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *problem: object) -> None:
        """After an exception, unfinished groups go on, for the trainer's restart. Otherwise they are cancelled."""
        try:
            for supply in () if problem[0] else self._supplies:
                supply.want(0, self._version or 0)
                await supply.cancel_unfinished()
        finally:
            await self._resources.__aexit__(*problem)  # pyright: ignore[reportArgumentType]

    @property
    def stale(self) -> int:
        """How many groups were skipped as stale."""
        return sum(supply.feed.stale for supply in self._supplies)

    @property
    def equal(self) -> int:
        """How many groups were dropped because their rewards were all equal."""
        return sum(supply.equal for supply in self._supplies)

    async def batch(self, policy_version: int) -> list[Group]:
        """Wait for `batch_size` groups that are fresh at this step. Returns fewer only if that sets `ended`."""
        check_version(policy_version, is_required=True)
        self._want(self._max_staleness + 1, policy_version)
        shares = list(zip(self._supplies, self._coming[0], strict=True))
        while True:
            self._changed.clear()
            for supply in self._supplies:
                await supply.skip_unfit(policy_version)
            is_filled = [supply.has_ended or len(supply.ready) >= share for supply, share in shares]
            if all(is_filled) and not self._changed.is_set():
                break
            await self._changed.wait()
        if not self._max_staleness:
            self._want(0, policy_version)
            await asyncio.gather(*(supply.cancel_unfinished() for supply in self._supplies))
        self.ended = any(len(supply.ready) < share for supply, share in shares)
        taken = [(supply, supply.take(share)) for supply, share in shares]
        self._given += taken
        self._coming.popleft()
        self._coming.append(next(self._all_shares))
        self._want(self._max_staleness, policy_version)
        return [group for _, groups in taken for group in groups]

    async def ack(self) -> None:
        """Acknowledge the batches returned so far. Until then, a trainer that restarts gets their groups again."""
        while self._given:
            supply, groups = self._given[0]
            await supply.feed.ack(groups)
            del self._given[0]

    async def pause(self, *, abort: bool = False, timeout: float | None = None) -> None:
        """Like `AsyncRun.pause`, for all the runs. So are `unpause` and `rewind`."""
        await asyncio.gather(*(supply.run.pause(abort=abort, timeout=timeout) for supply in self._supplies))

    async def unpause(self, policy_version: int | None = None) -> None:
        await asyncio.gather(*(supply.run.unpause(policy_version) for supply in self._supplies))
        if policy_version is not None and self._version is not None and policy_version > self._version:
            self._want(self._max_staleness + 1, policy_version)

    async def rewind(self, policy_version: int) -> None:
        self._given, self._version = [], None
        await asyncio.gather(*(supply.rewind(policy_version) for supply in self._supplies))

    def _want(self, batches: int, policy_version: int) -> None:
        """Have the runs work on that many batches. Any more would be stale before the trainer came to them."""
        self._version = policy_version
        for index, supply in enumerate(self._supplies):
            groups = sum(shares[index] for shares in list(self._coming)[:batches])
            supply.want(math.ceil(groups * self._oversample), policy_version)


def _check_settings(sources: Sequence[Source], batch_size: int, max_staleness: int, oversample: float) -> None:
    if not sources or not all(isinstance(it, Source) and 0 < it.weight < math.inf for it in sources):
        raise UsageError("give a list of one or more Source objects, each with a weight above 0")
    if type(batch_size) is not int or batch_size < 1:
        raise UsageError(f"batch_size is a number of groups, so it must be an int from 1 up, not {batch_size!r}")
    if type(max_staleness) is not int or not 0 <= max_staleness <= 1000:
        raise UsageError(f"max_staleness must be an int from 0 to 1000, not {max_staleness!r}")
    if not 1 <= oversample <= 100:
        raise UsageError(f"oversample is a factor, so it must be from 1 to 100, not {oversample!r}")
    for source in sources:
        check_options(source.options)


def _shares(weights: Sequence[float], batch_size: int) -> Iterator[list[int]]:
    """Yield each source's number of groups in each batch. What rounding takes from one batch goes to a later one."""
    owed = [0.0] * len(weights)
    while True:
        shares = [0] * len(weights)
        for _ in range(batch_size):
            owed = [before + weight / sum(weights) for before, weight in zip(owed, weights, strict=True)]
            chosen = owed.index(max(owed))
            owed[chosen] -= 1
            shares[chosen] += 1
        yield shares


def _over_and_over(run: AsyncRun, skipped: int) -> Iterator[Task]:
    """Yield the run's own tasks without end. Skipping the first lets a trainer that restarts go on where it was."""
    while True:
        count = 0
        for count, task in enumerate(run.tasks(), 1):
            if count > skipped:
                yield task
        skipped = skipped % count if skipped >= count else 0
