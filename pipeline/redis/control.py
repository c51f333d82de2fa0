"""Pauses or cancels a run, retries its failed rollouts, drops one of its feeds, or forgets it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Container

from ...configs.errors import UsageError
from .keys import run_key
from .status import RunStatus, get_run, list_feeds
from .store import Store, as_text


async def cancel_run(store: Store, run: str) -> RunStatus:
    """Stop the run. Returns the status that it had just before."""
    status = await get_run(store, run)
    await store.transition("cancel", run=run, uid=status.uid)
    return status


async def set_paused(
    store: Store, run: str, paused: bool, abort: bool = False, policy_version: int | None = None
) -> RunStatus:
    """Hold or release the run's model calls and the start of its rollouts. Returns the status that it had before."""
    status, version = await get_run(store, run), as_text(policy_version)
    await store.transition("pause", run=run, uid=status.uid, paused=paused, abort=abort, policy_version=version)
    return status


async def wait_for_workers(store: Store, status: RunStatus, timeout: float | None) -> list[str]:
    """Wait until the fleet has obeyed the last pause or unpause. Return the workers that have not, at the timeout."""
    began = time.monotonic()
    while workers := await store.transition("list_disobeying", run=status.name, uid=status.uid):
        if timeout is not None and time.monotonic() - began > timeout:
            break
        await asyncio.sleep(poll_seconds(time.monotonic() - began))
    return sorted({worker.decode() for worker in workers})


def poll_seconds(waited: float) -> float:
    """Return how soon to ask again about a pause. Asking late then adds about 1% to a weight sync of any length."""
    return min(max(0.02, waited / 50), 0.25)


async def was_only_denied(store: Store, status: RunStatus) -> bool:
    """Return whether the run has errors and no score, and each error is the provider's denial, as of a wrong key."""
    if status.scored or not status.errors or status.fed or status.has_freed_errors:
        return False
    async for page in store.scan_hash(run_key(status.name, "notes")):
        for errors in (value for field, value in page.items() if field.endswith(b":errors") and value):
            if json.loads(errors.splitlines()[-1])["type"] not in ("ProviderDenied", "Cancelled"):
                return False
    return True


async def list_tasks(store: Store, run: str) -> AsyncIterator[tuple[str, str]]:
    """Yield the group and the id of each of the run's tasks."""
    await get_run(store, run)
    async for page in store.scan_hash(run_key(run, "hashes")):
        for group, value in page.items():
            yield group.decode(), value.decode().partition(" ")[2]


async def retry_run(store: Store, run: str, groups: Container[str] | None = None) -> int:
    """Queue the errored and cancelled rollouts again, of all groups or of those given. Returns how many there were."""
    status = await get_run(store, run)
    if status.fed:
        raise UsageError(
            f"the groups of run {run!r} come from a program, and cannot be retried; submit them with retry_errors"
        )
    # Collect the ids before retrying any. A scan may return a rollout twice, and if it had failed again in between, it
    # would be retried twice.
    failed = sorted(
        {
            rollout.decode()
            async for page in store.scan_hash(run_key(run, "state"))
            for rollout, state in page.items()
            if state in (b"error", b"cancelled")
        }
    )
    failed = [rollout for rollout in failed if groups is None or rollout.rpartition("-")[0] in groups]
    retried = 0
    for start in range(0, len(failed), 200):
        retried += await store.transition("retry", run=run, uid=status.uid, rollouts=failed[start : start + 200])
    return retried


async def forget_run(store: Store, run: str) -> RunStatus:
    """Delete the keys of a run that is over. Returns the status that it had."""
    status = await get_run(store, run)
    if await store.transition("forget_run", run=run, uid=status.uid):
        return status
    unread = [feed.name for feed in await list_feeds(store, run) if feed.lag != 0]
    if status.is_over and unread:
        remedy = f"let it, or use `rollstream drop {run} {unread[0]}`"
        raise UsageError(f"the feed {unread[0]!r} has not read all of run {run!r}; {remedy}")
    raise UsageError(
        f"run {run!r} has work that is not stored yet; wait for it, or use `rollstream cancel {run}` first"
    )


async def drop_feed(store: Store, run: str, name: str) -> None:
    await get_run(store, run)
    known = [feed.name for feed in await list_feeds(store, run)]
    if name not in known:
        raise UsageError(f"run {run!r} has no feed {name!r}; its feeds are: {', '.join(known) or 'none'}")
    await store.transition("drop_feed", run=run, name=name)
