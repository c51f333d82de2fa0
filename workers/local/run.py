"""Runs a whole run on this machine: the producer, and a worker of each stage."""

import asyncio
import contextlib
import logging
import os
import shlex
from collections.abc import AsyncIterator, Coroutine, Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UsageError
from ...configs.loading import ConfigSource, find_config
from ...pipeline.files.opening import open_files
from ...pipeline.loop_thread import LoopThread
from ...pipeline.producer import Plan, submit
from ...pipeline.redis.control import retry_run
from ...pipeline.redis.keys import events_key
from ...pipeline.redis.progress import GO_ON, OnNote, OnProgress, wait_until_done
from ...pipeline.redis.status import RunStatus
from ...pipeline.redis.store import RedisFull, Store, connect
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.report import Report
from ..host.process import raise_file_limit
from ..runtimes.mounts import hide, hide_socket
from .checks import check_host, check_out_folder, check_rewards, check_settings
from .private_link import linked
from .private_redis import find_server, private_redis
from .stages import LocalStages
from .unsaved import take_back

log = logging.getLogger(__name__)


def run(
    config: ConfigSource,
    out: str | Path = "runs",
    redis: str | None = None,
    fresh: bool = False,
    *,
    overrides: Mapping[str, str] | None = None,
    retry_errors: bool = False,
    workers: int = 1,
    on_progress: OnProgress | None = None,
    on_note: OnNote | None = None,
) -> dict[str, Any]:
    """Do what `rollstream run` does, and return what `rollstream report --json` prints.

    `config` is a TOML file, a shipped example's name, a dict or a RunConfig. `out` is a folder or an s3:// URL.

    The same call again resumes. A failed rollout is counted in the result; a bad config raises UsageError. If the run
    stops, as at `limits.max_cost`, the result counts the `unfinished` rollouts, and a note or a warning says why. On
    Ctrl-C, finished work is saved before KeyboardInterrupt is raised. `on_progress` gets the run's counts a few times a
    second, and `on_note` gets the notes on how the run starts and what holds it up. Both may be called from another
    thread.
    """
    on_stop = on_note or log.warning
    files, url, on_note = open_files(out), redis or os.environ.get("REDIS_URL"), on_note or log.info
    if workers < 1:
        raise UsageError(
            f"workers is the number of processes that hold sessions, so it must be 1 or more, not {workers}"
        )
    plan = Plan.load(config, overrides)
    folder = RunFolder(files / plan.spec.name)
    check_settings(plan, on_note)
    check_out_folder(plan, files)
    hide(files.location, *([find_config(config)] if isinstance(config, str | Path) else []))
    hide_socket(url)
    raise_file_limit()

    has_begun = False

    async def work() -> None:
        nonlocal has_begun
        await check_rewards(plan.spec, scored_here=True)
        check_host(plan.spec)
        async with _redis_for(folder, url, workers, on_note) as (store, address, socket):
            with _claim(folder, fresh, on_note), linked(folder.path, socket):
                has_begun = True
                await asyncio.to_thread(take_back, folder)
                producer = _Producer(plan, folder, retry_errors, on_note)
                # If Redis is full, only the workers can make room. They start, and the rest is submitted meanwhile.
                with contextlib.suppress(RedisFull):
                    await producer.submit(store, fresh)
                stages = LocalStages(store, address, plan.spec.config, files, workers, None if url else on_stop)
                waiting = producer.wait(store.with_patience(), on_progress or (lambda _: None))
                status = await _until_done(waiting, stages)
                if not status.done:
                    on_stop(f"{status.stopped_because}\n{GO_ON}")

    try:
        with contextlib.closing(LoopThread()) as thread:
            thread.call(work())
    except KeyboardInterrupt:
        if has_begun:
            advice = "run the same command, without --fresh, to resume"
            on_note(f"Interrupted. The results so far are in {folder.path}; {advice}.")
        raise
    return Report(folder).figures()


@contextlib.asynccontextmanager
async def _redis_for(
    folder: RunFolder, url: str | None, workers: int, on_note: OnNote
) -> AsyncIterator[tuple[Store, str | None, str | None]]:
    """Yield the store, its URL (None for fakeredis), and its socket's path if the server is private."""
    socket = None
    async with contextlib.AsyncExitStack() as stack:
        if not url and (server := find_server()):
            url, socket = await stack.enter_async_context(private_redis(server))
            client = "valkey-cli" if server.endswith("valkey-server") else "redis-cli"
            on_note(
                f"Watch: {client} -s {shlex.quote(socket)} XREAD BLOCK 0 STREAMS {events_key(Path(folder.path).name)} 0"
            )
            on_note(f"   or: {shlex.join(['rollstream', 'tail', str(folder.path)])}")
        if url:
            yield await stack.enter_async_context(connect(url)), url, socket
            return
        if workers > 1:
            raise UsageError("--workers needs a real Redis; install redis-server or valkey-server, or pass --redis URL")
        on_note("No redis-server on PATH, so this run uses fakeredis: no outside readers, and no more workers.")
        yield await stack.enter_async_context(Store.in_process()), None, None


def _claim(folder: RunFolder, fresh: bool, on_note: OnNote) -> contextlib.ExitStack:
    """Create the run's folder and return its lock, held. With `fresh`, first move an existing folder aside."""
    if fresh and folder.files.exists():
        with folder.files.lock("run"):
            on_note(f"Moved the earlier run to {folder.move_aside()}.")
    if isinstance(folder.path, Path):
        folder.files.prepare()
    (held := contextlib.ExitStack()).enter_context(folder.files.lock("run"))
    return held


class _Producer:
    def __init__(self, plan: Plan, folder: RunFolder, retry_errors: bool, on_note: OnNote) -> None:
        self._plan, self._folder, self._retry_errors, self._on_note = plan, folder, retry_errors, on_note
        self._has_submitted = False

    async def submit(self, store: Store, fresh: bool = False) -> None:
        plan, submission = self._plan, await submit(store, self._plan, self._folder, fresh)
        retried = await retry_run(store, plan.spec.name) if self._retry_errors else 0
        self._has_submitted = True
        resumed = f"; reusing {submission.reused - retried} results" if submission.reused else ""
        retrying = f", retrying {retried}" if retried else ""
        self._on_note(f"Run {plan.spec.name}: {plan.total} rollouts{resumed}{retrying}.")
        if submission.reused - retried == plan.total:
            self._on_note("Nothing is left to run. If the agent has changed, add --fresh.")

    async def wait(self, store: Store, on_progress: OnProgress) -> RunStatus:
        if not self._has_submitted:
            await self.submit(store)
        return await wait_until_done(
            store, self._plan.spec, lambda _: submit(store, self._plan, self._folder), on_progress, self._on_note
        )


async def _until_done(waiting: Coroutine[Any, Any, RunStatus], stages: LocalStages) -> RunStatus:
    """Run the workers until the run is done or has stopped. If a worker ends first, its error is raised."""
    done = asyncio.create_task(waiting)
    try:
        ended, _ = await asyncio.wait([done, *await stages.start()], return_when=asyncio.FIRST_COMPLETED)
    finally:
        done.cancel()
        await stages.stop()
    for task in ended:
        task.result()
    return done.result()
