"""`rollstream pause`, `unpause`, `cancel`, `retry`, `drop` and `forget`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from ..pipeline.redis.control import (
    cancel_run,
    drop_feed,
    forget_run,
    list_tasks,
    retry_run,
    set_paused,
    wait_for_workers,
)
from ..pipeline.redis.status import RunStatus, get_run
from ..pipeline.redis.store import Store, connect
from ..pipeline.redis.sweeps import get_runs
from ..pipeline.tasks.id_patterns import IdPatterns
from .exits import Exit
from .formatting import counted
from .locate import locate_run
from .logs import set_up_logging
from .terminal import say, show


def pause(
    run: str, url: str | None, paused: bool, wait: bool = False, abort: bool = False, policy_version: int | None = None
) -> int:
    run, url = locate_run(run, url)

    async def act(store: Store, runs: list[RunStatus]) -> None:
        befores = [await set_paused(store, it.name, paused, abort, policy_version) for it in runs]
        for before in befores:
            if wait or abort or policy_version is not None:
                await wait_for_workers(store, before, None)
            if before.done or before.stop:
                show(f"{before.name} is already {'done' if before.done else 'being cancelled'}.")
            elif paused:
                calls = "No call is in flight" if wait or abort else "Calls in flight will finish"
                show(f"{before.name} is paused. {calls}; `rollstream unpause` releases the rest.")
            else:
                was = "no longer" if before.paused else "not"
                show(f"{before.name} is {was} paused. {before.stopped_because}".strip())

    return _on_runs(run, url, act)


def _on_runs(name: str, url: str | None, act: Callable[[Store, list[RunStatus]], Awaitable[None]]) -> int:
    """Act on the run of that name, or on the runs of the sweep."""

    async def connect_and_act() -> None:
        async with connect(url) as store:
            await act(store, await get_runs(store, name))

    set_up_logging()
    asyncio.run(connect_and_act())
    return Exit.OK


def cancel(run: str, url: str | None) -> int:
    async def act(store: Store, runs: list[RunStatus]) -> None:
        for before in [await cancel_run(store, it.name) for it in runs]:
            if before.done:
                show(f"{before.name} is already done.")
            else:
                show(f"Cancelling {before.name}: {before.running} running, {before.queued} queued.")

    return _on_runs(*locate_run(run, url), act)


def retry(run: str, tasks: Sequence[str], url: str | None) -> int:
    async def act(store: Store, runs: list[RunStatus]) -> None:
        chosen = await _groups_of(store, runs, tasks) if tasks else {}
        for name in (it.name for it in runs):
            count = await retry_run(store, name, chosen.get(name))
            none = f"{name} has no failed or cancelled rollouts{' of those tasks' if tasks else ''}."
            show(f"Retrying {counted(count, 'rollout')} of {name}." if count else none)
            if lack_of_tasks := (await get_run(store, name)).lack_of_tasks:
                say(f"Note: {lack_of_tasks}")

    return _on_runs(*locate_run(run, url), act)


async def _groups_of(store: Store, runs: list[RunStatus], tasks: Sequence[str]) -> dict[str, set[str]]:
    patterns = IdPatterns(tasks, "--task")
    groups = {
        run.name: {group async for group, task_id in list_tasks(store, run.name) if patterns.matches(task_id)}
        for run in runs
    }
    patterns.require_matches()
    return groups


def forget(run: str, url: str | None) -> int:
    async def act(store: Store, runs: list[RunStatus]) -> None:
        # A run with work left is refused, and then none of its sweep is forgotten.
        for name in (it.name for it in sorted(runs, key=lambda it: it.is_over)):
            show(f"Redis no longer has {name}. Its results are in {(await forget_run(store, name)).home}.")

    return _on_runs(run, url, act)


def drop(run: str, feed: str, url: str | None) -> int:
    async def act() -> None:
        async with connect(url) as store:
            await drop_feed(store, run, feed)
        show(f"{run} no longer keeps results for the feed {feed}.")

    set_up_logging()
    asyncio.run(act())
    return Exit.OK
