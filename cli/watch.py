"""`rollstream status` and `rollstream tail`."""

import asyncio
import json
import time
from typing import get_args

import msgspec

from ..configs.errors import UsageError
from ..pipeline.status import RunStatus, Stage, WorkerInfo, find_run, follow_events, get_run, list_runs, list_workers
from .exits import Exit
from .logs import set_up_logging
from .startup import connect
from .terminal import say, show, table

COUNTS = ("total", "queued", "running", "scored", "errors", "cancelled")


def status(run: str | None, as_json: bool, url: str | None) -> int:
    async def gather() -> tuple[list[RunStatus], list[WorkerInfo]]:
        async with connect(url) as store:
            if run:
                return [await get_run(store, run)], await list_workers(store)
            runs = []
            for name in await list_runs(store):
                try:
                    runs.append(await find_run(store, name))
                except UsageError as error:
                    say(str(error))
            return [found for found in runs if found], await list_workers(store)

    set_up_logging()
    runs, workers = asyncio.run(gather())
    if as_json:
        described = [found.counts() | {"notes": _notes(found, workers)} for found in runs]
        show(json.dumps(described[0] if run else {"runs": described, "workers": msgspec.to_builtins(workers)}))
    else:
        _show_runs(runs, workers)
        _show_workers(workers)
    return Exit.OK


def _notes(run: RunStatus, workers: list[WorkerInfo]) -> list[str]:
    return [*([run.stop] if run.stop else []), *run.obstacles(workers)]


def _show_runs(runs: list[RunStatus], workers: list[WorkerInfo]) -> None:
    rows = [
        (run.name, *map(run.counts().get, COUNTS), run.completed, run.unwritten, "yes" if run.done else "no")
        for run in runs
    ]
    show(table([("run", *COUNTS, "to score", "to write", "done"), *rows]) if rows else "No runs.")
    for run in runs:
        for note in _notes(run, workers):
            show(f"{run.name}: {note}")


def _show_workers(workers: list[WorkerInfo]) -> None:
    rows = [(worker.name, worker.stage, worker.queue or "", worker.only or "all", worker.busy) for worker in workers]
    show("\n" + (table([("worker", "stage", "queue", "runs", "busy"), *rows]) if rows else "No workers."))
    absent = sorted(set(get_args(Stage)) - {worker.stage for worker in workers})
    if workers and absent:
        show(f"Stages with no worker: {', '.join(absent)}")


def tail(run: str, url: str | None) -> int:
    async def follow() -> None:
        async with connect(url) as store:
            async for event in follow_events(store.with_patience(), run):
                clock = time.strftime("%H:%M:%S", time.localtime(int(event["id"].partition("-")[0]) / 1000))
                turn = f" turn {event['turn']}" if event["turn"] else ""
                show(f"{clock} {event['rollout']} attempt {event['attempt']}{turn} {event['type']} {event['data']}")

    set_up_logging()
    asyncio.run(follow())
    return Exit.OK
