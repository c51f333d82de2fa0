"""Waits for a run to be done, and reports on it meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ...configs.errors import UsageError
from ...schemas.job import RunSpec
from .lost_runs import is_lost
from .status import RunStatus, find_run, list_workers
from .store import Store

POLL_SECONDS, LAST_POLL_SECONDS = 0.25, 0.05
OBSTACLE_SECONDS = 3
GO_ON = "What is unfinished has no result. Once the cause is gone, the same command, without --fresh, goes on."

OnNote = Callable[[str], None]
OnProgress = Callable[[dict[str, Any]], None]


def _lacks_tasks(status: RunStatus, spec: RunSpec) -> bool:
    # Submitting would take up a run that has been stopped, and would shrink one that another producer has extended.
    is_as_submitted = status.uid == spec.uid and status.total <= spec.total and not status.stopped_because
    return is_as_submitted and (status.submitted < spec.total or status.taskless > 0)


async def wait_until_done(
    store: Store,
    spec: RunSpec,
    submit_again: Callable[[str], Awaitable[object]],
    on_progress: OnProgress,
    on_note: OnNote,
) -> RunStatus:
    """Poll until the run is done, or has stopped with work left, and return its final status.

    `on_progress` gets the run's counts at each poll. `on_note` is called once for each problem that delays the run.
    If Redis lacks the run or some of its tasks, `submit_again` is called with the run's home, or "" if it has none.
    """
    run, uid, home, checked = spec.name, spec.uid, "", time.monotonic()
    told: set[str] = set()
    while True:
        status = await find_run(store, run)
        if _lacks_tasks(status, spec) if status else await is_lost(store, run, uid):
            on_note(f"Note: Redis lacks {'tasks of ' if status else ''}run {run}, so it is submitted again.")
            await submit_again(status.home if status else home)
            await asyncio.sleep(POLL_SECONDS)
            continue
        if not status or status.uid != uid:
            raise UsageError(f"run {run!r} has been deleted from Redis, or replaced; resume it from its folder")
        home = status.home
        mean = status.reward_sum / status.rewarded if status.rewarded else None
        on_progress(status.counts() | {"mean_reward": mean})
        if status.is_over:
            return status
        if time.monotonic() - checked > OBSTACLE_SECONDS:
            checked = time.monotonic()
            for obstacle in set(status.obstacles(await list_workers(store))) - told:
                told.add(obstacle)
                on_note(f"Note: {obstacle}")
        await asyncio.sleep(POLL_SECONDS if status.queued or status.running > 1 else LAST_POLL_SECONDS)
