"""The accounts that a worker has open, which all its boxes share."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import AsyncIterator
from contextvars import ContextVar

from ....configs.runtime import RemoteConfig
from ...host.process import uninterrupted
from .account import ACCOUNT_KEYS, Account, Pace

# It waits for a line from the worker. If the worker dies, or knows that it may have left boxes, none comes.
_WATCHER = 'read -r _ || exec "$@"'


class Accounts:
    """An account is opened at its first use, and closed when no block of `kept_open` or `use` is left."""

    def __init__(self, pace: Pace | None = None) -> None:
        self._pace = pace or self._pace_alone
        self._open: dict[str, Account] = {}
        self._watchers: dict[Account, asyncio.subprocess.Process] = {}
        self._users = 0
        self._lock = asyncio.Lock()
        self._next_turn = 0.0

    @contextlib.asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users and self._open:
                await uninterrupted(self._close())

    @contextlib.asynccontextmanager
    async def use(self, config: RemoteConfig, creates: bool = False) -> AsyncIterator[Account]:
        """With `creates`, a process is left to remove the account's boxes if this one is killed."""
        key = config.model_dump_json(include={*ACCOUNT_KEYS, "kit_claim"})
        async with self.kept_open():
            async with self._lock:
                if not (account := self._open.get(key)):
                    await (account := Account(config, self._pace)).open()
                    self._open[key] = account
                if creates and account not in self._watchers:
                    await uninterrupted(self._start_watcher(account))
            yield account

    async def _start_watcher(self, account: Account) -> None:
        remover = [sys.executable, "-P", "-m", f"{__package__}.leftovers", account.table, account.owner]
        self._watchers[account] = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHER, "-", *remover),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            env=os.environ,
            start_new_session=True,
        )

    async def _close(self) -> None:
        accounts, self._open = self._open.values(), {}
        for account in accounts:
            if (watcher := self._watchers.pop(account, None)) and watcher.stdin:
                watcher.stdin.write(b"" if account.may_have_leaked else b"\n")
                watcher.stdin.close()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(watcher.wait(), 30)
            with contextlib.suppress(Exception):
                await account.provider.close()

    async def _pace_alone(self, _: Account, rate: float) -> float:
        turn = max(self._next_turn, now := time.monotonic())
        self._next_turn = turn + 1 / rate
        return turn - now


workers_accounts: ContextVar[Accounts | None] = ContextVar("workers_accounts", default=None)
"""A session worker sets it for its rollouts. Any other box opens an account for itself."""
