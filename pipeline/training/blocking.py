"""Blocking versions of AsyncRun, AsyncFeed and AsyncMixture, for programs that are not async. Those document them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar, Unpack

from ...configs.loading import ConfigSource
from ...schemas.episode import WireEpisode
from ...schemas.task import Task
from ...schemas.trace import WireTrace
from ..loop_thread import LoopThread
from .feed import AsyncFeed
from .group_options import GroupOptions, Scheduling, SubmitOptions
from .groups import Group
from .mixture import AsyncMixture, Source
from .run import AsyncRun, TaskSource

T = TypeVar("T", AsyncRun, AsyncFeed, AsyncMixture)
U = TypeVar("U", AsyncRun, AsyncMixture)


class _Blocking(Generic[T]):
    def __init__(self, inner: T) -> None:
        """Connect immediately, so that `with` is optional, which suits a notebook."""
        self._inner: T = inner
        self._thread = LoopThread()
        try:
            self._thread.call(inner.__aenter__())
        except BaseException:
            self._thread.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *problem: object) -> None:
        if not self._thread.closed:
            with contextlib.closing(self._thread):
                self._thread.call(self._inner.__aexit__(*problem))


class _Pausable(_Blocking[U]):
    """What a run and a mixture have in common."""

    def pause(self, *, abort: bool = False, timeout: float | None = None) -> None:
        self._thread.call(self._inner.pause(abort=abort, timeout=timeout))

    def unpause(self, policy_version: int | None = None) -> None:
        self._thread.call(self._inner.unpause(policy_version))

    def rewind(self, policy_version: int) -> None:
        self._thread.call(self._inner.rewind(policy_version))


class Feed(_Blocking[AsyncFeed]):
    """The blocking version of AsyncFeed."""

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
        super().__init__(AsyncFeed(run, name, redis=redis, max_staleness=max_staleness, late_ok=late_ok, lease=lease))
        self.name = name

    @property
    def stale(self) -> int:
        return self._inner.stale

    @property
    def missed(self) -> int:
        return self._inner.missed

    @property
    def ended(self) -> bool:
        return self._inner.ended

    def groups(self, count: int = 1, *, policy_version: int | None = None, timeout: float | None = None) -> list[Group]:
        return self._thread.call(self._inner.groups(count, policy_version=policy_version, timeout=timeout))

    def traces(
        self, count: int = 1, *, policy_version: int | None = None, timeout: float | None = None
    ) -> list[WireTrace]:
        return self._thread.call(self._inner.traces(count, policy_version=policy_version, timeout=timeout))

    def ack(self, items: Iterable[Group | WireTrace] | None = None) -> None:
        self._thread.call(self._inner.ack(items))

    def close(self) -> None:
        """Release the feed for another reader and disconnect, as leaving the `with` block does."""
        self.__exit__(None)


class Run(_Pausable[AsyncRun]):
    """The blocking version of AsyncRun."""

    def __init__(self, config: ConfigSource, *, redis: str | None = None, fresh: bool = False) -> None:
        super().__init__(AsyncRun(config, redis=redis, fresh=fresh))
        self.name, self.group_size, self._url = self._inner.name, self._inner.group_size, redis

    def tasks(self) -> Iterator[Task]:
        return self._inner.tasks()

    def submit(
        self,
        task: TaskSource,
        *,
        group: str | None = None,
        policy_version: int | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        return self._thread.call(self._inner.submit(task, group=group, policy_version=policy_version, **options))

    def rollout(
        self,
        task: TaskSource,
        base_url: str | Sequence[str] | None = None,
        model: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        policy_version: int | None = None,
        **options: Unpack[Scheduling],
    ) -> WireEpisode:
        return self._thread.call(self._inner.rollout(task, base_url, model, sampling, policy_version, **options))

    def rollouts(self, task: TaskSource, **options: Unpack[GroupOptions]) -> list[WireEpisode]:
        return self._thread.call(self._inner.rollouts(task, **options))

    def start_rollouts(self, task: TaskSource, **options: Unpack[GroupOptions]) -> Future[list[WireEpisode]]:
        """Like `rollouts`, but return at once. Cancelling the future cancels the group."""
        return self._thread.start(self._inner.rollouts(task, **options))

    def cancel(self, group: str) -> None:
        self._thread.call(self._inner.cancel(group))

    def close(self, *, wait: bool = False) -> None:
        self._thread.call(self._inner.close(wait=wait))

    def status(self) -> dict[str, Any]:
        return self._thread.call(self._inner.status())

    def feed(self, name: str, **options: Any) -> Feed:
        return Feed(self.name, name, redis=self._url, **options)

    def drop_feed(self, name: str) -> None:
        self._thread.call(self._inner.drop_feed(name))


class Mixture(_Pausable[AsyncMixture]):
    """The blocking version of AsyncMixture."""

    def __init__(self, sources: Sequence[Source], batch_size: int, **options: Any) -> None:
        super().__init__(AsyncMixture(sources, batch_size, **options))

    @property
    def stale(self) -> int:
        return self._inner.stale

    @property
    def equal(self) -> int:
        return self._inner.equal

    @property
    def ended(self) -> bool:
        return self._inner.ended

    def batch(self, policy_version: int) -> list[Group]:
        return self._thread.call(self._inner.batch(policy_version))

    def ack(self) -> None:
        self._thread.call(self._inner.ack())
