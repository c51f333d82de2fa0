"""Feeds: named readers that receive every result of a run."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self, TypeVar

from ...configs.base import check_name
from ...configs.errors import UsageError
from ...schemas.trace import WireTrace, from_lines
from ..redis.feed_client import FeedClient, FeedLost, FeedPage, Freshness
from ..redis.status import get_run
from ..redis.store import RedisAway, Store, connect
from .groups import Group, GroupAssembler
from .repeats import Repeats
from .staleness import is_rewound, is_stale

log = logging.getLogger(__name__)
T = TypeVar("T", Group, WireTrace)
R = TypeVar("R")

WAIT_MILLISECONDS = 250
STALL_SECONDS = 10
LOST_SECONDS = 5
"""How long a reader waits for the run's producer to bring back a run that Redis has lost."""
_STALLS = {
    "empty": "no rollout is queued or running; submitting a group id that the run has already seen adds nothing",
    "paused": "the run is paused; if a trainer stopped during a weight sync, call unpause",
    "behind": (
        "no rollout starts while a feed is behind; "
        "if this feed is the one, raise limits.lag_bytes above the size of one batch"
    ),
}
_OLD_VERSION = (
    "Feed %s of run %s skips a result as stale: it was submitted at version %d, but sampled by version %d. "
    "After each weight sync, update the version that the server reports, or the one that unpause names."
)


class EntriesGone(UsageError):
    """The run's first results were trimmed from the stream before this feed was created."""


class AsyncFeed:
    """A named reader of a run's results. Use it with `async with`.

    A result that it returns stays in Redis until `ack`. If it is never acknowledged, the feed's next reader gets it
    again.
    """

    def __init__(
        self,
        run: str,
        name: str,
        *,
        redis: str | None = None,
        max_staleness: int | None = None,
        late_ok: bool = False,
        lease: float = 30,
    ) -> None:
        if check_name(name, "a feed") == "sink":
            raise UsageError("'sink' is the name of rollstream's own reader; choose another")
        self.run, self.name, self.max_staleness = run, name, max_staleness
        self.stale = 0
        """How many groups or traces this reader has skipped because they exceeded `max_staleness`."""
        self.missed = 0
        """With `late_ok`, how many entries had been trimmed before the feed was created."""
        self.ended = False
        """Whether the run will have no more results, and this reader has returned them all."""
        self._url, self._late_ok, self._lease = redis, late_ok, lease
        self._resources = contextlib.AsyncExitStack()
        self._positions: dict[str | None, str] = {}
        """The id of the last entry read, by the epoch in which it was read."""
        self._unread: deque[tuple[str, WireTrace]] = deque()
        self._assembler = GroupAssembler()
        self._given: dict[int, tuple[object, list[str]]] = {}
        self._mode: str | None = None
        self._newest_version: int | None = None
        self._rewound_to: list[int] = []
        self._stalled_since: float | None = None
        self._repeats, self._holding_again = Repeats(), asyncio.Lock()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as resources:
            self._store: Store = await resources.enter_async_context(connect(self._url))
            uid = (await get_run(self._store, self.run)).uid
            self._store.patient = True
            self._client = FeedClient(self._store, self.run, uid, self.name, self._lease)
            await self._hold()
            resources.push_async_callback(self._release, asyncio.create_task(self._keep_holding()))
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def groups(
        self, count: int = 1, *, policy_version: int | None = None, timeout: float | None = None
    ) -> list[Group]:
        """Wait for `count` whole groups and return them. Returns fewer only at the timeout or the end of the run."""

        def ready() -> list[tuple[Group, list[str]]]:
            while self._unread:
                self._assembler.add(*self._unread.popleft())
            return [(group, group.entry_ids) for group in self._assembler.whole]

        return await self._gather("groups", ready, self._assembler.whole, count, policy_version, timeout)

    async def traces(
        self, count: int = 1, *, policy_version: int | None = None, timeout: float | None = None
    ) -> list[WireTrace]:
        """Wait for `count` traces, of any seat, and return them in the order they were scored.

        Returns fewer only at the timeout or the end of the run.
        """

        def ready() -> list[tuple[WireTrace, list[str]]]:
            return [(trace, [entry_id]) for entry_id, trace in self._unread]

        return await self._gather("traces", ready, self._unread, count, policy_version, timeout)

    async def ack(self, items: Iterable[Group | WireTrace] | None = None) -> None:
        """Acknowledge these items atomically or, with no argument, everything that has been returned so far."""
        listed = [items] if isinstance(items, Group | WireTrace) else items
        keys = list(self._given) if listed is None else [id(item) for item in listed]
        if not self._given.keys() >= set(keys):
            raise UsageError(
                f"ack takes {self._mode or 'items'} that this feed returned, and that are not yet acknowledged"
            )
        await self._acknowledge_given(keys)

    async def _acknowledge_given(self, keys: list[int], stale: int | None = None) -> None:
        await self._acknowledge([entry for key in keys for entry in self._given[key][1]], stale)
        for key in keys:
            self._given.pop(key, None)

    async def _acknowledge(self, entry_ids: list[str], stale: int | None = None) -> None:
        await self._as_holder(lambda: self._client.acknowledge(self._repeats.with_repeats(entry_ids), stale))
        self._repeats.note_acknowledged(entry_ids)

    async def _as_holder(self, request: Callable[[], Awaitable[R]]) -> R:
        """Make the request. If Redis may have gone back in time, first hold the feed again, to read it anew."""
        while True:
            epoch = self._client.epoch
            try:
                return await request()
            except FeedLost as lost:
                async with self._holding_again:
                    if self._client.epoch == epoch:
                        await self._hold(lost)

    async def _gather(
        self,
        mode: str,
        ready: Callable[[], list[tuple[T, list[str]]]],
        queue: deque[Any],
        count: int,
        policy_version: int | None,
        timeout: float | None,
    ) -> list[T]:
        """Read until `count` items are ready, acknowledging and skipping stale and rewound ones, and return them.

        Items leave the queue only as they are returned, so that a cancelled call loses none.
        """
        if (self._mode or mode) != mode:
            raise UsageError(f"this feed reads {self._mode}; open another, under another name, for {mode}")
        self._mode, deadline, is_over = mode, None if timeout is None else time.monotonic() + timeout, False
        freshness = Freshness(mode, self.max_staleness, policy_version)
        # Items that were read earlier may have gone stale, or been rewound, since.
        self._note_versions(await self._as_holder(lambda: self._client.read("0", (), freshness, count=0)))
        while True:
            current = self._newest_version if policy_version is None else policy_version
            found = ready()
            rewound = {index for index, (item, _) in enumerate(found) if is_rewound(item, self._rewound_to)}
            stale = {index for index, (item, _) in enumerate(found) if is_stale(item, current, self.max_staleness)}
            stale -= rewound
            if skipped := sorted(rewound | stale, reverse=True):
                await self._acknowledge([it for at in skipped for it in found[at][1]], len(stale))
                if not self.stale and stale:
                    self._notice_version_gap(found[min(stale)][0], current)
                self.stale += len(stale)
                for index in skipped:
                    del queue[index]
                    self._note_skipped(found[index][0])
            elif len(found) >= count or is_over:
                break
            else:
                is_over = await self._read(deadline, freshness)
        for item, ids in found[:count]:
            queue.popleft()
            self._given[id(item)] = item, ids
        self.ended &= not queue
        return [item for item, _ in found[:count]]

    def _note_skipped(self, item: Group | WireTrace) -> None:
        """For a subclass that replaces what is skipped."""

    def _notice_version_gap(self, item: Group | WireTrace, current: int | None) -> None:
        """A server whose version is never updated makes everything stale, and the trainer would only see a wait."""
        submitted = item.policy_version if isinstance(item, Group) else item.rollout.policy_version
        if submitted is not None and submitted == current and (versions := item.policy_versions):
            log.warning(_OLD_VERSION, self.name, self.run, submitted, versions[0])

    def _note_versions(self, page: FeedPage) -> None:
        self._newest_version, self._rewound_to = page.newest_version, page.rewound_to

    async def _read(self, deadline: float | None, freshness: Freshness) -> bool:
        """Read one page, and wait briefly if it is empty. Returns True at the end of the run or at the deadline."""

        async def read() -> FeedPage:
            epoch = self._client.epoch
            page = await self._client.read(self._positions.get(epoch, "0"), self._assembler.open, freshness)
            self._positions = {epoch: page.entries[-1][0]} if page.entries else self._positions
            return page

        self._note_versions(page := await self._as_holder(read))
        self.ended = page.is_last
        for entry_id, line in page.entries:
            self._receive(entry_id, line)
        self._assembler.close(page.settled)
        if self._repeats.to_acknowledge:
            await self._acknowledge(self._repeats.to_acknowledge)
            self._repeats.to_acknowledge = []
        if page.idle_because == "abandoned" and not page.settled:
            raise FeedLost(
                f"Redis has restarted or failed over, and no program that submitted to run {self.run!r} has it open; "
                "groups may have been lost, so open the run and submit them again"
            )
        self._notice_stall(page.idle_because)
        if page.entries or (page.settled and not page.is_last):
            return False
        if page.stopped_because and not page.is_last:
            raise UsageError(f"run {self.run!r} has stopped; open it again to go on. {page.stopped_because}")
        left = (
            WAIT_MILLISECONDS
            if deadline is None
            else min(WAIT_MILLISECONDS, round((deadline - time.monotonic()) * 1000))
        )
        if page.is_last or left <= 0:
            return True
        await self._client.wait_for_entry(left)
        return False

    def _receive(self, entry_id: str, line: bytes) -> None:
        try:
            [trace] = from_lines(line)
        except (ValueError, RecursionError) as error:
            log.error(
                "Feed %s of run %s skips entry %s, which is not a trace: %.300s", self.name, self.run, entry_id, error
            )
            self._repeats.to_acknowledge.append(entry_id)
        else:
            if self._repeats.is_new(entry_id, trace):
                self._unread.append((entry_id, trace))

    def _notice_stall(self, why: str) -> None:
        self._stalled_since = (self._stalled_since or time.monotonic()) if why else None
        if self._stalled_since and time.monotonic() - self._stalled_since > STALL_SECONDS:
            self._stalled_since = time.monotonic() + 30 * STALL_SECONDS
            log.warning("Feed %s of run %s is waiting: %s.", self.name, self.run, _STALLS[why])

    async def _hold(self, lost: FeedLost | None = None) -> None:
        """Become the feed's reader, waiting for up to one lease if another reader holds it.

        A crashed reader's lease expires in that time. A live reader renews its lease, and then this raises FeedLost.
        `lost` is the error to raise if the reader had the feed, and has lost it to something other than a rollback.
        """
        deadline = None
        while True:
            outcome, amount = await self._client.hold(self._late_ok, self.max_staleness)
            if outcome == "made" and not lost:
                log.warning("%r is not in `feeds`. The run now keeps results for it, until it is dropped.", self.name)
            if outcome in ("held", "made"):
                self.missed += amount
                return
            if outcome == "late":
                raise EntriesGone(
                    f"the first {amount} results of run {self.run!r} were trimmed from the stream; list {self.name!r} "
                    "in `feeds` from the start, or pass late_ok=True and read them from the run's folder"
                )
            deadline = deadline or time.monotonic() + (LOST_SECONDS if outcome == "lost" else amount / 1000 + 0.5)
            if outcome == "gone":
                raise lost or FeedLost(f"run {self.run!r} was deleted or replaced; open the feed again")
            if outcome == "lost" and time.monotonic() > deadline:
                raise FeedLost(f"Redis has lost run {self.run!r}; open or submit the run again, and then the feed")
            if time.monotonic() > deadline:
                raise FeedLost(f"another reader holds {self.name!r} of run {self.run!r}; stop it, or use another name")
            await asyncio.sleep(0.1)

    async def _keep_holding(self) -> None:
        with contextlib.suppress(FeedLost, EntriesGone):
            while True:
                await asyncio.sleep(self._lease / 4)
                await self._as_holder(self._client.renew)

    async def _release(self, keeper: "asyncio.Task[None]") -> None:
        keeper.cancel()
        await asyncio.wait([keeper])
        self._store.patient = False
        with contextlib.suppress(RedisAway):
            await self._client.release()
