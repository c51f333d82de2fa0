"""A session worker's part in the fleet's remote boxes: it takes turns to create them, and removes a dead worker's."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from ...pipeline.redis.clients import Owner, SessionClient
from ...pipeline.redis.store import RedisAway
from ..failures import BoxError, Failure
from ..runtimes.remote.account import Account
from ..runtimes.remote.accounts import Accounts
from ..runtimes.remote.leftovers import remove_leftovers

log = logging.getLogger(__name__)

LONGEST_CHECK_SECONDS = 10


class RemoteBoxes:
    def __init__(self, client: SessionClient) -> None:
        self.accounts = Accounts(self._take_turn)
        self._client = client
        self._used: set[Account] = set()
        self._not_ours: set[str] = set()
        """Dead owners whose accounts this worker has no key or SDK for."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.accounts.kept_open():
            checking = asyncio.create_task(self._check_for_dead_owners())
            try:
                yield
            finally:
                checking.cancel()
                await asyncio.wait([checking])
        with contextlib.suppress(RedisAway):
            for account in (account for account in self._used if not account.may_have_leaked):
                await self._client.forget_owner(account.owner)

    async def _take_turn(self, account: Account, per_second: float) -> float:
        self._used.add(account)
        return await self._client.box_turn(account.owner, account.table, account.fingerprint, per_second)

    async def _check_for_dead_owners(self) -> None:
        while True:
            await asyncio.sleep(min(self._client.lease / 2, LONGEST_CHECK_SECONDS))
            with contextlib.suppress(RedisAway):
                for owner in await self._client.dead_owners(self._not_ours | {it.owner for it in self._used}):
                    await self._clean_up_after(owner)

    async def _clean_up_after(self, owner: Owner) -> None:
        try:
            removed = await remove_leftovers(self.accounts, owner.table, owner.owner, owner.fingerprint)
        except BoxError as error:
            log.warning("Cannot remove the boxes of a dead worker, and will try again: %s", error)
            return
        except (Failure, ValueError):
            removed = None
        if removed is None:
            self._not_ours.add(owner.owner)
        elif removed:
            # The owner is kept until a search finds nothing, since a box that it asked for may be listed only later.
            log.warning("Removed %d boxes that a dead worker had left", removed)
        else:
            await self._client.forget_owner(owner.owner, owner.seen)
