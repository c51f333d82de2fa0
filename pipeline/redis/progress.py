"""Waits for a run to be done, and reports on it meanwhile."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from ...configs.errors import UsageError
from .status import RunStatus, find_run, list_workers
from .store import Store

POLL_SECONDS, LAST_POLL_SECONDS = 0.25, 0.05
OBSTACLE_SECONDS = 3
GO_ON = "What is unfinished has no result. Once the cause is gone, the same command, without --fresh, goes on."

OnNote = Callable[[str], None]
OnProgress = Callable[[dict[str, Any]], None]


async def wait_until_done(store: Store, run: str, uid: str, on_progress: OnProgress, on_note: OnNote) -> RunStatus:
    """Poll until the run is done, or has stopped with work left, and return its final status.

    `on_progress` gets the run's counts at each poll. `on_note` is called once for each problem that delays the run.
    """
    checked = time.monotonic()
    told: set[str] = set()
    while True:
        status = await find_run(store, run)
        if not status or status.uid != uid:
            raise UsageError(f"run {run!r} is no longer in Redis; resume it from its folder")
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
