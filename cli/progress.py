"""Shows a run's progress until it is done: a bar on a terminal, plain lines anywhere else."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from ..configs.errors import UsageError
from ..pipeline.redis.status import RunStatus, find_run, list_workers
from ..pipeline.redis.store import Store
from .terminal import say

POLL_SECONDS, LAST_POLL_SECONDS = 0.25, 0.05
LINE_SECONDS = 5
OBSTACLE_SECONDS = 3

Display = Callable[[RunStatus, str], None]


def describe_progress(status: RunStatus, seconds: float, results_at_start: int) -> str:
    parts = [f"{status.results}/{status.total}", f"{status.running} running"]
    parts += [f"{status.errors} errors"] + ([f"{status.cancelled} cancelled"] if status.cancelled else [])
    if status.rewarded:
        parts.append(f"mean reward {status.reward_sum / status.rewarded:.3f}")
    if (gained := status.results - results_at_start) > 0 and not status.done:
        parts.append(f"ETA {timedelta(seconds=round(seconds / gained * (status.total - status.results)))}")
    return ", ".join(parts)


@contextlib.contextmanager
def _bar() -> Iterator[Display]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=24), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task("")
        yield lambda status, text: bar.update(
            task, total=status.total, completed=status.results, description=text, refresh=True
        )


@contextlib.contextmanager
def _lines() -> Iterator[Display]:
    due = time.monotonic() + 1

    def display(status: RunStatus, text: str) -> None:
        nonlocal due
        if status.done or time.monotonic() >= due:
            due = time.monotonic() + LINE_SECONDS
            say(text)

    yield display


async def watch_progress(store: Store, run: str, uid: str) -> RunStatus:
    started = checked = time.monotonic()
    first: RunStatus | None = None
    told: set[str] = set()
    with _bar() if sys.stderr.isatty() else _lines() as display:
        while True:
            status = await find_run(store, run)
            if not status or status.uid != uid:
                raise UsageError(f"run {run!r} has gone from Redis; resume it from its folder")
            first = first or status
            display(status, describe_progress(status, time.monotonic() - started, first.results))
            if status.done:
                return status
            if time.monotonic() - checked > OBSTACLE_SECONDS:
                checked = time.monotonic()
                for obstacle in set(status.obstacles(await list_workers(store))) - told:
                    told.add(obstacle)
                    say(f"Note: {obstacle}")
            await asyncio.sleep(POLL_SECONDS if status.queued or status.running > 1 else LAST_POLL_SECONDS)
