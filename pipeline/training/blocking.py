"""Blocking versions of AsyncRun and AsyncFeed, for programs that are not async. The async classes document them."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from ...configs.loading import ConfigSource
from ...schemas.trace import WireTrace
from ..loop_thread import LoopThread
from .feed import AsyncFeed
from .groups import Group
from .run import AsyncRun

T = TypeVar("T", AsyncRun, AsyncFeed)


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
        self.name = inner.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *problem: object) -> None:
        if not self._thread.closed:
            with contextlib.closing(self._thread):
                self._thread.call(self._inner.__aexit__(*problem))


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


class Run(_Blocking[AsyncRun]):
    """The blocking version of AsyncRun."""

    def __init__(self, config: ConfigSource, *, redis: str | None = None, fresh: bool = False) -> None:
        super().__init__(AsyncRun(config, redis=redis, fresh=fresh))
        self.group_size, self._url = self._inner.group_size, redis

    def submit(
        self, task: str | Mapping[str, Any], *, group: str | None = None, policy_version: int | None = None
    ) -> str:
        return self._thread.call(self._inner.submit(task, group=group, policy_version=policy_version))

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
