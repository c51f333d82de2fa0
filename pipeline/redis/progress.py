"""Waits for runs to be done, and reports on them meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ...configs.errors import UsageError
from ...schemas.job import RunSpec
from .lost_runs import is_lost
from .status import RunStatus, WorkerInfo, find_run, list_workers
from .store import Store
from .sweeps import by_reason, sweep_counts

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
    specs: Sequence[RunSpec],
    submit_again: Callable[[str, str], Awaitable[object]],
    on_progress: OnProgress,
    on_note: OnNote,
) -> list[RunStatus]:
    """Poll until each run is done, or has stopped with work left, and return their final statuses.

    `specs` are one run's, or a sweep's. `on_progress` gets their counts at each poll. `on_note` is called once for each
    problem that delays them. If Redis lacks a run or some of its tasks, `submit_again` is called with the run's name
    and its home, or "" if it has none.
    """
    homes, checked = dict.fromkeys((spec.name for spec in specs), ""), time.monotonic()
    told, seen = set[str](), set[str]()

    async def poll(spec: RunSpec) -> RunStatus:
        run = spec.name
        while True:
            status = await find_run(store, run)
            if not (_lacks_tasks(status, spec) if status else await is_lost(store, run, spec.uid)):
                break
            on_note(f"Note: Redis lacks {'tasks of ' if status else ''}run {run}, so it is submitted again.")
            await submit_again(run, status.home if status else homes[run])
            await asyncio.sleep(POLL_SECONDS)
        if not status or status.uid != spec.uid:
            raise UsageError(f"run {run!r} has been deleted from Redis, or replaced; resume it from its folder")
        homes[run] = status.home
        return status

    while True:
        runs = [await poll(spec) for spec in specs]
        on_progress(_counts(specs[0], runs))
        if all(run.is_over for run in runs):
            return runs
        if time.monotonic() - checked > OBSTACLE_SECONDS:
            checked = time.monotonic()
            # Among many runs, some always wait a moment for a busy worker. So an obstacle must be seen twice.
            before, seen = seen, _obstacles(runs, await list_workers(store))
            for obstacle in sorted((seen & before if len(runs) > 1 else seen) - told):
                told.add(obstacle)
                on_note(f"Note: {obstacle}")
        is_busy = sum(run.running + 2 * run.queued for run in runs) > 1
        await asyncio.sleep(POLL_SECONDS if is_busy else LAST_POLL_SECONDS)


def _counts(first: RunSpec, runs: Sequence[RunStatus]) -> dict[str, Any]:
    if first.sweep:
        return sweep_counts(first.sweep.name, runs) | {"mean_reward": None}
    return runs[0].counts() | {"mean_reward": runs[0].reward_sum / runs[0].rewarded if runs[0].rewarded else None}


def _obstacles(runs: Sequence[RunStatus], workers: list[WorkerInfo]) -> set[str]:
    stopped = by_reason({run.name: run.stopped_because if run.is_over else "" for run in runs})
    return {*stopped, *(obstacle for run in runs for obstacle in run.obstacles(workers))}
