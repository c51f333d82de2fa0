"""A feed reader's client for Redis. `lua/feeds.lua` describes each transition."""

import secrets
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ...configs.errors import UsageError
from .keys import run_key
from .store import Store, as_text

READ_ENTRIES = 256


class FeedLost(UsageError):
    """Another reader holds the feed's name, or the feed or its run is gone."""


class FeedPage(NamedTuple):
    entries: list[tuple[str, bytes]]
    """The id and the trace of each entry."""
    settled: list[str]
    """The groups that the reader has partly read, and that will get no more results."""
    is_last: bool
    """Whether the run has all its results, and the reader has read them all."""
    idle_because: Literal["", "empty", "behind", "paused", "abandoned"]
    newest_version: int | None
    """The policy version that was last given to `submit`, `unpause` or `rewind`."""
    stopped_because: str
    """Why the run will get no more results until it is opened again, or ""."""
    rewound_to: list[int]
    """The policy version of each of the run's rewinds, in order."""


class Freshness(NamedTuple):
    """What a reader takes as stale."""

    mode: str
    max_staleness: int | None
    version: int | None
    """The trainer's version. None stands for the run's newest."""


class FeedClient:
    """One reader of a feed. `renew`, `read` and `acknowledge` raise FeedLost once it no longer holds the feed."""

    def __init__(self, store: Store, run: str, uid: str, name: str, lease: float) -> None:
        self._store, self._run, self._name = store, run, name
        self._claim = {"run": run, "uid": uid, "name": name, "token": secrets.token_hex(12)}
        self._lease_milliseconds = round(lease * 1000)
        self.epoch: str | None = None
        """The epoch in which it last got the feed. In a later one it must `hold` the feed again."""

    async def hold(
        self, late_ok: bool, max_staleness: int | None
    ) -> tuple[Literal["held", "made", "late", "busy", "gone", "lost"], int]:
        """Try to become the feed's reader, and return the outcome and a number.

        For "busy", the number is the milliseconds left of the other reader's lease. Otherwise it is how many entries
        the feed has missed.
        """
        bounds = {"late_ok": late_ok, "max_staleness": as_text(max_staleness)}
        outcome, amount, epoch = await self._transition("hold_feed", **bounds)
        self.epoch = epoch.decode() if outcome.decode() in ("held", "made") else self.epoch
        return outcome.decode(), amount

    async def renew(self) -> None:
        await self._transition("renew_feed")

    async def release(self) -> None:
        """Let the next reader take the feed at once. It does nothing if the feed is already lost."""
        await self._store.transition("renew_feed", **self._claim, lease=0)

    async def read(
        self, after: str, open_groups: Iterable[str], freshness: Freshness, count: int = READ_ENTRIES
    ) -> FeedPage:
        bounds = {name: as_text(value) for name, value in freshness._asdict().items()}
        entries, settled, is_last, idle_because, version, halt, rewound_to = await self._transition(
            "read_feed", after=after, count=count, open_groups=list(open_groups), **bounds
        )
        return FeedPage(
            [(entry_id.decode(), trace) for entry_id, _, trace in entries],
            [group.decode() for group in settled],
            bool(is_last),
            idle_because.decode(),
            int(version) if version else None,
            halt.decode(),
            list(map(int, rewound_to.split())),
        )

    async def wait_for_entry(self, milliseconds: int) -> None:
        streams: Any = {run_key(self._run, "traces"): "$"}
        await self._store.attempt(lambda: self._store.redis.xread(streams, count=1, block=milliseconds))

    async def acknowledge(self, entry_ids: list[str], stale: int | None = None) -> None:
        """Acknowledge the entries. `stale` is how many groups or traces among them were skipped as too old."""
        await self._transition("acknowledge_feed", ids=entry_ids, stale=stale)

    async def _transition(self, transition: str, /, **arguments: Any) -> Any:
        if reply := await self._store.transition(
            transition, **self._claim, lease=self._lease_milliseconds, epoch=self.epoch, **arguments
        ):
            return reply
        raise FeedLost(
            f"feed {self._name!r} of run {self._run!r} was taken by another reader or dropped, or the run is gone"
        )
