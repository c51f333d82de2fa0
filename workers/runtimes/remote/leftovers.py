"""Removes the boxes that a worker has left. Run as a program, it takes an account's table and the owner."""

import asyncio
import contextlib
import sys

from ....configs.runtime import narrow_runtime
from ....schemas.encoding import decode
from ...failures import Failure
from .accounts import Accounts

PAUSES = (0, 2)
"""A box that the worker asked for just before it died may be listed only later."""


async def remove_leftovers(accounts: Accounts, table: str, owner: str, fingerprint: str | None = None) -> int | None:
    """Return how many boxes were removed, or None if this host's key is for another account. Raises a Failure."""
    async with accounts.use(narrow_runtime(decode(table))) as account:
        if fingerprint not in (None, account.fingerprint):
            return None
        await account.remove(found := await account.list(owner))
        return len(found)


async def _main(table: str, owner: str) -> None:
    async with (accounts := Accounts()).kept_open():
        for pause in PAUSES:
            await asyncio.sleep(pause)
            with contextlib.suppress(Failure):
                await remove_leftovers(accounts, table, owner)


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(_main(*sys.argv[1:]), 600))
