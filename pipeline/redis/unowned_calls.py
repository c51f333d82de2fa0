"""Lets model calls that belong to no run, such as a scan's, share the fleet's limits."""

import os
import secrets
import socket
from collections.abc import Sequence

from .call_reports import AccountReport, AccountState, QueueReport, QueueState
from .calls import CallsClient
from .store import Store


class UnownedCallsClient(CallsClient):
    """It takes its turns at each endpoint from Redis, but keeps its account here, so no run pays for its calls."""

    def __init__(self, store: Store) -> None:
        name = f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(3)}"
        super().__init__(store.with_patience(), name, "scorer")
        self._stop = ""

    async def sync(
        self, accounts: Sequence[AccountReport], queues: Sequence[QueueReport]
    ) -> tuple[list[AccountState], list[QueueState]]:
        self._stop = self._stop or next((it.stop for it in accounts if it.stop), "")
        _, of_queues = await super().sync([], queues)
        return [AccountState(stop=self._stop) for _ in accounts], of_queues
