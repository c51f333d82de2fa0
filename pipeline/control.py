"""Stopping a run, and running its failures again."""

from collections.abc import AsyncIterator
from typing import Any

from .keys import run_key
from .status import RunStatus, get_run
from .store import Store


async def scan_hash(store: Store, key: str) -> AsyncIterator[dict[bytes, bytes]]:
    cursor = 0
    while True:
        reply: Any = await store.attempt(lambda at=cursor: store.redis.hscan(key, at, count=500))
        cursor, page = reply
        yield page
        if not cursor:
            return


async def cancel_run(store: Store, run: str) -> RunStatus:
    """Stop the run. Returns its status from just before."""
    status = await get_run(store, run)
    await store.transition("cancel", run=run, uid=status.uid)
    return status


async def retry_run(store: Store, run: str) -> int:
    """Queue the errored and cancelled rollouts again. Returns how many there were."""
    status = await get_run(store, run)
    # Collected first, because a scan may return a rollout twice, and it may have failed again in between.
    failed = sorted(
        {
            rollout.decode()
            async for page in scan_hash(store, run_key(run, "state"))
            for rollout, state in page.items()
            if state in (b"error", b"cancelled")
        }
    )
    retried = 0
    for start in range(0, len(failed), 200):
        retried += await store.transition("retry", run=run, uid=status.uid, rollouts=failed[start : start + 200])
    return retried
