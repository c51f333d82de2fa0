"""Makes up for a Redis that has gone back in time or lost everything, for one program that has a fed run open.

The program remembers each group that it has submitted, until the group is stored and every feed has acknowledged it.
In a new epoch (see `lua/rollbacks.lua`) it submits them all again. Redis adds only those that it lacks, and a sink
gives those that were already stored their results.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass

from ...configs.errors import UsageError
from ..redis.groups_client import GroupsClient, Look, Submitted

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5
LOOK_GROUPS = 500


@dataclass
class _Remembered:
    submitted: Submitted
    is_added: bool = False
    is_cancelled: bool = False
    stored_by: tuple[int, ...] | None = None
    """An id in the traces stream that is not before the group's last result, once that is stored."""


class Recovery:
    def __init__(
        self,
        run: str,
        client: GroupsClient,
        reopen: Callable[[], Awaitable[bool]],
        awaited: Container[str],
        on_lost: Callable[[str, UsageError], None],
    ) -> None:
        """`reopen` opens the run if Redis has lost it, and returns whether it did. `on_lost` gets a refused group."""
        self.has_closed = False
        self._run, self._client, self._reopen, self._awaited, self._on_lost = run, client, reopen, awaited, on_lost
        self._groups: dict[str, _Remembered] = {}
        self._last: Look | None = None
        self._lock = asyncio.Lock()

    async def add(self, make: Callable[[], Submitted]) -> str | None:
        """Add the group that `make` describes. Returns None, or the reason why it was refused."""
        while True:
            submitted = make()
            # It is remembered first, since the server that answers may have just been replaced.
            remembered = self._groups.setdefault(submitted.stored, _Remembered(submitted))
            outcome = await self._client.add_group(submitted, self._last and self._last.epoch)
            if outcome == "rolled":
                await self.catch_up()
                continue
            if outcome in ("added", "known"):
                remembered.is_added = True
                return None
            self._groups.pop(submitted.stored, None)
            if outcome != "rewound":
                return outcome

    def note_cancelled(self, group: str) -> None:
        if remembered := self._groups.get(self._client.stored_id(group)):
            remembered.is_cancelled = True

    def forget_all(self) -> None:
        self._groups.clear()

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            # Whoever uses the run next meets the same error.
            with contextlib.suppress(UsageError):
                while await self.catch_up() > LOOK_GROUPS / 2:
                    pass

    async def catch_up(self) -> int:
        """Restore what Redis has lost, if anything, and forget groups that are safe. Returns how many those were."""
        async with self._lock:
            groups = list(itertools.islice((name for name, it in self._groups.items() if it.is_added), LOOK_GROUPS))
            look = await self._client.look(groups)
            is_needed = self._groups or not self.has_closed
            if not look and is_needed and await self._reopen():
                look = await self._client.look(groups)
            if not look:
                return 0
            if self._last and look.epoch != self._last.epoch:
                await self._restore(self._last)
                # If the epoch has changed once more by now, the next call finds out.
                self._last = self._last._replace(epoch=look.epoch)
                return 0
            self._last = look
            return sum(self._forget_if_safe(name, at in look.stored, look) for at, name in enumerate(groups))

    def _forget_if_safe(self, name: str, is_stored: bool, look: Look) -> bool:
        if not (group := self._groups.pop(name, None)):
            return False
        group.stored_by = group.stored_by or (look.last_result if is_stored else None)
        is_read = group.stored_by and (not look.first_needed or group.stored_by < look.first_needed)
        if not is_read or group.submitted.group in self._awaited:
            self._groups[name] = group  # It goes to the back, so that each gets its turn.
        return name not in self._groups

    def _tell_of_loss(self, group: str, reason: str) -> None:
        problem = f"Redis has lost group {group!r} of run {self._run!r}, and the run does not take it again. {reason}"
        log.error("%s", problem)
        self._on_lost(group, UsageError(problem))

    async def _restore(self, last: Look) -> None:
        await self._client.restore(last.control)
        added = 0
        for name, group in list(self._groups.items()):
            group.stored_by, outcome = None, await self._client.add_group(group.submitted, None)
            added += outcome == "added"
            if outcome in ("added", "known") and group.is_cancelled:
                await self._client.cancel_group(group.submitted.group)
            elif outcome not in ("added", "known", "rolled"):
                self._groups.pop(name, None)
                if outcome != "rewound" or group.submitted.group in self._awaited:
                    self._tell_of_loss(group.submitted.group, "It was rewound." if outcome == "rewound" else outcome)
        if self.has_closed:
            await self._client.close()
        if added:
            log.warning("Redis had lost %d groups of run %s. They are submitted again.", added, self._run)
