"""`rollstream pause`, `unpause`, `cancel`, `retry` and `drop`."""

import asyncio

from ..pipeline.redis.control import cancel_run, drop_feed, retry_run, set_paused
from ..pipeline.redis.store import connect
from .exits import Exit
from .locate import locate_run
from .logs import set_up_logging
from .terminal import show


def pause(run: str, url: str | None, paused: bool) -> int:
    run, url = locate_run(run, url)

    async def act() -> None:
        async with connect(url) as store:
            before = await set_paused(store, run, paused)
        if before.done or before.stop:
            show(f"{run} is already {'done' if before.done else 'being cancelled'}.")
        elif paused:
            show(f"{run} is paused. Calls in flight will finish; `rollstream unpause` releases the rest.")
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


def retry(run: str, url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            count = await retry_run(store, run)
        show(f"Retrying {count} rollouts of {run}." if count else f"{run} has no failed or cancelled rollouts.")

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
