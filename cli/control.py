"""`rollstream cancel` and `rollstream retry`."""

import asyncio

from ..pipeline.control import cancel_run, retry_run
from .exits import Exit
from .logs import set_up_logging
from .startup import connect
from .terminal import show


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
