"""A worker's client for what the fleet shares about model calls. `lua/calls.lua` describes the transition."""

import itertools
from collections.abc import Sequence

import msgspec

from .call_reports import AccountReport, AccountState, QueueReport, QueueState
from .status import Stage
from .store import Store


class CallsClient:
    def __init__(self, store: Store, worker: str, stage: Stage) -> None:
        self.store, self.worker, self._stage = store, worker, stage
        self._numbers = itertools.count(1)

    async def sync(
        self, accounts: Sequence[AccountReport], queues: Sequence[QueueReport]
    ) -> tuple[list[AccountState], list[QueueState]]:
        """Send the reports, and return the fleet's state for each."""
        sender = {"worker": self.worker, "stage": self._stage, "number": next(self._numbers)}
        of_accounts, of_queues = await self.store.transition("sync_calls", accounts=accounts, queues=queues, **sender)
        return (
            [msgspec.json.decode(state, type=AccountState, strict=False) for state in of_accounts],
            [msgspec.json.decode(state, type=QueueState, strict=False) for state in of_queues],
        )
