"""`rollstream pause`, `unpause`, `cancel`, `retry`, `drop` and `forget`."""

import asyncio
from collections.abc import Sequence

from ..pipeline.redis.control import (
    cancel_run,
    drop_feed,
    forget_run,
    list_tasks,
    retry_run,
    set_paused,
    wait_for_workers,
)
from ..pipeline.redis.status import get_run
from ..pipeline.redis.store import Store, connect
from ..pipeline.tasks.id_patterns import IdPatterns
from .exits import Exit
from .locate import locate_run
from .logs import set_up_logging
from .terminal import say, show


def pause(
    run: str, url: str | None, paused: bool, wait: bool = False, abort: bool = False, policy_version: int | None = None
) -> int:
    run, url = locate_run(run, url)

    async def act() -> None:
        async with connect(url) as store:
            before = await set_paused(store, run, paused, abort, policy_version)
            if wait or abort or policy_version is not None:
                await wait_for_workers(store, before, None)
        if before.done or before.stop:
            show(f"{run} is already {'done' if before.done else 'being cancelled'}.")
        elif paused:
            calls = "No call is in flight" if wait or abort else "Calls in flight will finish"
            show(f"{run} is paused. {calls}; `rollstream unpause` releases the rest.")
        else:
            show(f"{run} is {'no longer' if before.paused else 'not'} paused. {before.stopped_because}".strip())

    set_up_logging()
    asyncio.run(act())
    return Exit.OK


def cancel(run: str, url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            before = await cancel_run(store, run)
        if before.done:
            show(f"{run} is already done.")
        else:
            show(f"Cancelling {run}: {before.running} running, {before.queued} queued.")

    set_up_logging()
    asyncio.run(act())
    return Exit.OK


def retry(run: str, tasks: Sequence[str], url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            count = await retry_run(store, run, await _groups_of(store, run, tasks) if tasks else None)
            lack_of_tasks = (await get_run(store, run)).lack_of_tasks
        none = f"{run} has no failed or cancelled rollouts{' of those tasks' if tasks else ''}."
        show(f"Retrying {count} rollouts of {run}." if count else none)
        if lack_of_tasks:
            say(f"Note: {lack_of_tasks}")

    set_up_logging()
    asyncio.run(act())
    return Exit.OK


async def _groups_of(store: Store, run: str, tasks: Sequence[str]) -> set[str]:
    patterns = IdPatterns(tasks, "--task")
    groups = {group async for group, task_id in list_tasks(store, run) if patterns.matches(task_id)}
    patterns.require_matches()
    return groups


def forget(run: str, url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            before = await forget_run(store, run)
        show(f"Redis no longer has {run}. Its results are in {before.home}.")

    set_up_logging()
    asyncio.run(act())
    return Exit.OK


def drop(run: str, feed: str, url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            await drop_feed(store, run, feed)
        show(f"{run} no longer keeps results for the feed {feed}.")

    set_up_logging()
    asyncio.run(act())
    return Exit.OK
