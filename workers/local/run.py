"""Runs a whole run on this machine: the producer, and a worker of each stage."""

import asyncio
import contextlib
import logging
import os
import shlex
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UsageError
from ...configs.loading import ConfigSource, find_config
from ...configs.paths import refuse_url
from ...pipeline.loop_thread import LoopThread
from ...pipeline.producer import Plan, submit
from ...pipeline.redis.control import retry_run
from ...pipeline.redis.keys import events_key
from ...pipeline.redis.progress import GO_ON, OnNote, OnProgress, wait_until_done
from ...pipeline.redis.status import RunStatus
from ...pipeline.redis.store import Store, connect
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.report import Report
from ...pipeline.tasks.checks import refuse_mounting
from ..host.process import raise_file_limit
from ..runtimes.mounts import hide, hide_socket
from .checks import check_host, check_rewards, check_settings
from .private_link import linked
from .private_redis import find_server, private_redis
from .stages import LocalStages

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

    `config` is a TOML file, a shipped example's name, a dict or a RunConfig. The same call again resumes. A failed
    rollout is counted in the result; a bad config raises UsageError. If the run stops, as at `limits.max_cost`, the
    result counts the `unfinished` rollouts, and a note or a warning says why. On Ctrl-C, finished work is saved before
    KeyboardInterrupt is raised. `on_progress` gets the run's counts a few times a second, and `on_note` gets the
    notes on how the run starts and what holds it up. Both may be called from another thread.
    """
    on_stop = on_note or log.warning
    refuse_url(out, "out")
    out, url, on_note = Path(out).expanduser(), redis or os.environ.get("REDIS_URL"), on_note or log.info
    if workers < 1:
        raise UsageError(
            f"workers is the number of processes that hold sessions, so it must be 1 or more, not {workers}"
        )
    plan = Plan.load(config, overrides)
    folder = RunFolder(out / plan.spec.name)
    check_settings(plan, on_note)
    refuse_mounting(plan.config, out, "the results")
    hide(out, *([find_config(config)] if isinstance(config, str | Path) else []))
    hide_socket(url)
    raise_file_limit()

    has_begun = False

    async def work() -> None:
        nonlocal has_begun
        await check_rewards(plan.spec, scored_here=True)
        check_host(plan.spec)
        async with _redis_for(folder.path, url, workers, on_note) as (store, address, socket):
            with _claim(folder, fresh, on_note), linked(folder.path, socket):
                has_begun = True
                await _submit(store, plan, folder, fresh, retry_errors, on_note)
                stages = LocalStages(store, address, plan.spec.config, out, workers)
                status = await _until_done(store, plan, stages, on_progress or (lambda _: None), on_note)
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
    folder: Path, url: str | None, workers: int, on_note: OnNote
) -> AsyncIterator[tuple[Store, str | None, str | None]]:
    """Yield the store, its URL (None for fakeredis), and its socket's path if the server is private."""
    socket = None
    async with contextlib.AsyncExitStack() as stack:
        if not url and (server := find_server()):
            url, socket = await stack.enter_async_context(private_redis(server))
            client = "valkey-cli" if server.endswith("valkey-server") else "redis-cli"
            on_note(f"Watch: {client} -s {shlex.quote(socket)} XREAD BLOCK 0 STREAMS {events_key(folder.name)} 0")
            on_note(f"   or: {shlex.join(['rollstream', 'tail', str(folder)])}")
        if url:
            yield await stack.enter_async_context(connect(url)), url, socket
            return
        if workers > 1:
            raise UsageError("--workers needs a real Redis; install redis-server or valkey-server, or pass --redis URL")
        on_note("No redis-server on PATH, so this run uses fakeredis: no outside readers, and no more workers.")
        yield await stack.enter_async_context(Store.in_process()), None, None


@contextlib.contextmanager
def _claim(folder: RunFolder, fresh: bool, on_note: OnNote) -> Iterator[None]:
    """Create the run's folder and hold its lock. With `fresh`, first move an existing folder aside."""
    if fresh and folder.path.exists():
        with folder.lock("run"):
            on_note(f"Moved the earlier run to {folder.move_aside()}.")
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock("run"):
        yield


async def _submit(
    store: Store, plan: Plan, folder: RunFolder, fresh: bool, retry_errors: bool, on_note: OnNote
) -> None:
    submission = await submit(store, plan, folder, fresh)
    retried = await retry_run(store, plan.spec.name) if retry_errors else 0
    resumed = f"; reusing {submission.reused - retried} results" if submission.reused else ""
    on_note(f"Run {plan.spec.name}: {plan.total} rollouts{resumed}{f', retrying {retried}' if retried else ''}.")
    if submission.reused - retried == plan.total:
        on_note("Nothing is left to run. If the agent has changed, add --fresh.")


async def _until_done(
    store: Store, plan: Plan, stages: LocalStages, on_progress: OnProgress, on_note: OnNote
) -> RunStatus:
    """Run the workers until the run is done or has stopped. If a worker ends first, its error is raised."""
    done = asyncio.create_task(
        wait_until_done(store.with_patience(), plan.spec.name, plan.spec.uid, on_progress, on_note)
    )
    try:
        ended, _ = await asyncio.wait([done, *await stages.start()], return_when=asyncio.FIRST_COMPLETED)
    finally:
        done.cancel()
        await stages.stop()
    for task in ended:
        task.result()
    return done.result()
