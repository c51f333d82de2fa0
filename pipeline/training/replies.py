"""Receives the results that one client of a run awaits, and keeps that client's lease."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, KeysView

from ...configs.errors import UsageError
from ...schemas.episode import WireEpisode
from ...schemas.job import submitted_group
from ...schemas.trace import from_lines
from ..redis.groups_client import GroupsClient

log = logging.getLogger(__name__)

RENEW_MILLISECONDS = 1000
_BEHIND = "No rollout of run %s starts while the sink or a feed is behind. Start a sink, or drop an unread feed."


class _Awaited:
    def __init__(self, size: int) -> None:
        self.size = size
        self.episodes: dict[int, WireEpisode] = {}
        self.whole: asyncio.Future[list[WireEpisode]] = asyncio.Future()


class Replies:
    def __init__(self, run: str, client: GroupsClient) -> None:
        self._run, self._client = run, client
        self._awaited: dict[str, _Awaited] = {}
        self._receiving = asyncio.create_task(self._receive())

    @property
    def groups(self) -> KeysView[str]:
        return self._awaited.keys()

    def fail(self, group: str, error: Exception) -> None:
        if (awaited := self._awaited.get(group)) and not awaited.whole.done():
            awaited.whole.set_exception(error)

    @contextlib.contextmanager
    def expect(self, group: str, size: int) -> Iterator["asyncio.Future[list[WireEpisode]]"]:
        """Give the future of the group's episodes, in order. Enter this before the group is submitted."""
        if self._receiving.done():
            raise UsageError(f"run {self._run!r} is not open; await rollouts inside its `with` block")
        awaited = self._awaited[group] = _Awaited(size)
        try:
            yield awaited.whole
        finally:
            del self._awaited[group]
            awaited.whole.cancel()

    async def close(self) -> None:
        self._receiving.cancel()
        await asyncio.wait([self._receiving])
        self._fail_all(UsageError(f"this program left run {self._run!r} while it awaited a rollout"))

    async def _receive(self) -> None:
        read, has_warned = {}, False
        while True:
            try:
                reason, is_behind = await self._client.renew(list(read))
                if is_behind and self._awaited and not has_warned:
                    has_warned = True
                    log.warning(_BEHIND, self._run)
                if reason:
                    self._fail_all(UsageError(f"run {self._run!r} will not finish the rollout. {reason}"))
                for lines in (read := await self._client.replies(RENEW_MILLISECONDS)).values():
                    self._deliver(WireEpisode.of(from_lines(lines)))
            except Exception as error:
                # Those who wait get the error. The lease must still be renewed.
                self._fail_all(error)
                await asyncio.sleep(RENEW_MILLISECONDS / 1000)

    def _deliver(self, episode: WireEpisode) -> None:
        rollout = episode.traces[0].rollout
        if (awaited := self._awaited.get(submitted_group(rollout))) and not awaited.whole.done():
            awaited.episodes[rollout.index] = episode
            if len(awaited.episodes) == awaited.size:
                awaited.whole.set_result([awaited.episodes[index] for index in range(awaited.size)])

    def _fail_all(self, error: Exception) -> None:
        for group in self._awaited:
            self.fail(group, error)
