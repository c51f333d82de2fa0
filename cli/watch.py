"""`rollstream status` and `rollstream tail`."""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from typing import Any, get_args

import msgspec

from ..configs.errors import UsageError
from ..pipeline.redis.live import follow_events
from ..pipeline.redis.status import (
    FeedStatus,
    RunStatus,
    Stage,
    WorkerInfo,
    find_run,
    list_feeds,
    list_runs,
    list_workers,
)
from ..pipeline.redis.store import RedisAway, Store, connect
from ..pipeline.redis.sweeps import find_sweep, get_runs, sweep_counts
from .exits import Exit
from .locate import locate_run
from .logs import set_up_logging
from .terminal import dollars, say, show, table

COUNTS = ("total", "queued", "running", "scored", "errors", "cancelled")


def status(run: str | None, as_json: bool, url: str | None) -> int:
    if run:
        run, url = locate_run(run, url)
    elif not url:
        raise UsageError("name a run in progress, as runs/RUN; for a fleet, pass --redis URL or set REDIS_URL")

    async def gather() -> tuple[list[RunStatus], dict[str, list[FeedStatus]], list[WorkerInfo]]:
        async with connect(url) as store:
            runs = await get_runs(store, run) if run else await _known_runs(store)
            return runs, {found.name: await list_feeds(store, found.name) for found in runs}, await list_workers(store)

    set_up_logging()
    runs, feeds, workers = asyncio.run(gather())
    whole = sweep_counts(runs[0].sweep, runs) if run and runs[0].name != run else None
    if as_json:
        described = [
            found.counts() | {"feeds": msgspec.to_builtins(feeds[found.name]), "notes": found.notes(workers)}
            for found in runs
        ]
        if whole:
            show(json.dumps(whole | {"runs": described}))
        else:
            show(json.dumps(described[0] if run else {"runs": described, "workers": msgspec.to_builtins(workers)}))
    else:
        _show_runs(runs, whole, workers)
        _show_feeds(feeds)
        _show_workers(workers)
    return Exit.OK


async def _known_runs(store: Store) -> list[RunStatus]:
    runs = []
    for name in await list_runs(store):
        try:
            runs.append(await find_run(store, name))
        except UsageError as error:
            say(str(error))
    return [found for found in runs if found]


def _show_feeds(feeds: dict[str, list[FeedStatus]]) -> None:
    rows = [
        (
            run,
            feed.name,
            "?" if feed.lag is None else feed.lag,
            feed.unacknowledged,
            feed.stale,
            "yes" if feed.has_reader else "no",
        )
        for run, its_feeds in feeds.items()
        for feed in its_feeds
    ]
    if rows:
        show("\n" + table([("run", "feed", "lag", "unacknowledged", "stale", "reader"), *rows]))


def _show_runs(runs: list[RunStatus], sweep: dict[str, Any] | None, workers: list[WorkerInfo]) -> None:
    rows = [
        (
            run.name,
            *map(run.counts().get, COUNTS),
            run.completed,
            run.unwritten,
            "yes" if run.done else "open" if run.taking else "no",
        )
        for run in runs
    ]
    if sweep:
        waiting = sweep["backlog"]["scorer"], sweep["backlog"]["sink"]
        rows.append(("in all", *map(sweep.get, COUNTS), *waiting, "yes" if sweep["done"] else "no"))
    show(table([("run", *COUNTS, "to score", "to write", "done"), *rows]) if rows else "No runs.")
    for counts in [*(run.counts() for run in runs), *([sweep | {"run": "in all"}] if sweep else [])]:
        if (cost := counts["cost"])["usd"] is not None:
            has_estimate = cost["projected_usd"] and not counts["done"]
            projected = f", of about {dollars(cost['projected_usd'])} in all" if has_estimate else ""
            show(f"{counts['run']}: {dollars(cost['usd'])} spent{projected}")
    for run in runs:
        for note in run.notes(workers):
            show(f"{run.name}: {note}")


def _runs_served(worker: WorkerInfo) -> str:
    runs = (worker.only or "all").split(",")
    return runs[0] if len(runs) == 1 else f"{len(runs)} runs"


def _show_workers(workers: list[WorkerInfo]) -> None:
    rows = [(it.name, it.stage, it.queue or "", _runs_served(it), it.busy, it.handled) for it in workers]
    show("\n" + (table([("worker", "stage", "queue", "runs", "busy", "handled"), *rows]) if rows else "No workers."))
    absent = sorted(set(get_args(Stage)) - {worker.stage for worker in workers})
    if workers and absent:
        show(f"Stages with no worker: {', '.join(absent)}")


def tail(run: str, rollouts: Sequence[str], types: Sequence[str], as_json: bool, url: str | None) -> int:
    private, (run, url) = not url, locate_run(run, url)

    async def follow() -> None:
        async with connect(url) as store:
            # Wait out an outage of a fleet's Redis. A private Redis stops when its run ends, so do not wait for that.
            with contextlib.suppress(RedisAway):
                if not await find_run(store, run) and (runs := await find_sweep(store, run)):
                    raise UsageError(f"{run} is a sweep; follow one of its runs, such as {runs[0].name}")
                async for event in follow_events(store if private else store.with_patience(), run):
                    ids = {event["rollout"], event["rollout"].rpartition("-")[0]}
                    if (not rollouts or ids & set(rollouts)) and (not types or event["type"] in types):
                        show(_as_json(event) if as_json else _as_line(event))

    set_up_logging()
    asyncio.run(follow())
    return Exit.OK


def _as_line(event: dict[str, str]) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(int(event["id"].partition("-")[0]) / 1000))
    turn = f" turn {event['turn']}" if event["turn"] else ""
    return f"{clock} {event['rollout']} attempt {event['attempt']}{turn} {event['type']} {event['data']}"


def _as_json(event: dict[str, str]) -> str:
    return json.dumps(event | {name: json.loads(event[name] or "null") for name in ("attempt", "seq", "turn", "data")})
