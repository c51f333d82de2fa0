"""Runs a whole run or sweep on this machine: the producer, and a worker of each stage."""

import asyncio
import contextlib
import logging
import os
import shlex
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UsageError
from ...configs.loading import ConfigSource, find_config
from ...pipeline.files.base import Files, Location
from ...pipeline.files.opening import open_files
from ...pipeline.loop_thread import LoopThread
from ...pipeline.plan import Plan
from ...pipeline.producer import Submission, submit
from ...pipeline.redis.control import retry_run
from ...pipeline.redis.keys import events_key
from ...pipeline.redis.progress import GO_ON, OnNote, OnProgress, wait_until_done
from ...pipeline.redis.status import RunStatus
from ...pipeline.redis.store import RedisFull, Store, connect
from ...pipeline.redis.sweeps import by_reason
from ...pipeline.results.folder import RunFolder
from ...pipeline.results.leaderboard import leaderboard
from ...pipeline.results.report import Report
from ...pipeline.results.sweep_folders import folders_of_sweep, sweep_of
from ...pipeline.sweep import Plans, prepare_sweep, refuse_other_owner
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
    For a sweep the result is its leaderboard, with `not_run` if this host lacks something that some of its runs need.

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
    plans = Plans.load(config, overrides)
    place = (files / plans.name).location
    check_settings(plans, on_note)
    for plan in plans.runs:
        check_out_folder(plan, files)
    hide(files.location, *([find_config(config)] if isinstance(config, str | Path) else []))
    hide_socket(url)
    raise_file_limit()

    has_begun, not_run = False, dict[str, str]()

    async def work() -> None:
        nonlocal has_begun
        await check_rewards(*(plan.spec for plan in plans.runs), scored_here=True)
        not_run.update(_leave_out_unfit(plans, on_stop))
        async with _redis_for(place, plans.runs[0].spec.name, url, workers, on_note) as (store, address, socket):
            with _claim(plans, files, fresh, socket, on_note):
                has_begun = True
                producer = _Producer(plans, files, retry_errors, on_note)
                # If Redis is full, only the workers can make room. They start, and the rest is submitted meanwhile.
                with contextlib.suppress(RedisFull):
                    await producer.submit(store, fresh)
                configs = [plan.spec.config for plan in plans.runs]
                stages = LocalStages(store, address, configs, files, workers, None if url else on_stop)
                runs = await _until_done(producer.wait(store.with_patience(), on_progress or (lambda _: None)), stages)
                if reasons := by_reason({run.name: "" if run.done else run.stopped_because for run in runs}):
                    on_stop("\n".join([*reasons, GO_ON]))

    try:
        with contextlib.closing(LoopThread()) as thread:
            thread.call(work())
    except KeyboardInterrupt:
        if has_begun:
            advice = "run the same command, without --fresh, to resume"
            kept = f"The results so far are in {place}{'-*' if plans.is_sweep else ''}; {advice}"
            is_gone = isinstance(place, Path) and not plans.is_sweep and not place.exists()
            on_note(f"Interrupted. {f'The folder {place} has been removed' if is_gone else kept}.")
        raise
    if not plans.is_sweep:
        return Report(RunFolder(place)).figures()
    figures = leaderboard([Report(folder).entry() for folder in folders_of_sweep(files, plans.name)])
    return figures | ({"not_run": not_run} if not_run else {})


def _leave_out_unfit(plans: Plans, warn: OnNote) -> dict[str, str]:
    """Drop the runs that this host cannot serve, and return the reason for each. Raises UsageError if that is all."""
    reasons: dict[str, str] = {}
    for plan in plans.runs:
        try:
            check_host(plan.spec)
        except UsageError as error:
            reasons[plan.spec.name] = str(error)
    if len(reasons) == len(plans.runs):
        raise UsageError("\n".join(by_reason(reasons)))
    for reason in by_reason({plan.spec.name: reasons.get(plan.spec.name, "") for plan in plans.runs}):
        warn(f"Left out {reason}")
    plans.runs = [plan for plan in plans.runs if plan.spec.name not in reasons]
    return reasons


@contextlib.asynccontextmanager
async def _redis_for(
    place: Location, first_run: str, url: str | None, workers: int, on_note: OnNote
) -> AsyncIterator[tuple[Store, str | None, str | None]]:
    """Yield the store, its URL (None for fakeredis), and its socket's path if the server is private."""
    socket = None
    async with contextlib.AsyncExitStack() as stack:
        if not url and (server := find_server()):
            url, socket = await stack.enter_async_context(private_redis(server))
            client = "valkey-cli" if server.endswith("valkey-server") else "redis-cli"
            command = "tail" if Path(place).name == first_run else "status"
            on_note(f"Watch: {client} -s {shlex.quote(socket)} XREAD BLOCK 0 STREAMS {events_key(first_run)} 0")
            on_note(f"   or: {shlex.join(['rollstream', command, str(place)])}")
        if url:
            yield await stack.enter_async_context(connect(url)), url, socket
            return
        if workers > 1:
            raise UsageError("--workers needs a real Redis; install redis-server or valkey-server, or pass --redis URL")
        on_note("No redis-server on PATH, so this run uses fakeredis: no outside readers, and no more workers.")
        yield await stack.enter_async_context(Store.in_process()), None, None


@contextlib.contextmanager
def _claim(plans: Plans, out: Files, fresh: bool, socket: str | None, on_note: OnNote) -> Iterator[None]:
    """Create the runs' folders and hold their locks. With `fresh`, first move the existing folders aside."""
    folders = {plan.spec.name: RunFolder(out / plan.spec.name) for plan in plans.runs}
    others = folders_of_sweep(out, plans.name, besides=folders) if fresh and plans.is_sweep else []
    for name, folder in folders.items() if plans.is_sweep else ():
        refuse_other_owner(name, sweep_of(folder), plans.name)
    with contextlib.ExitStack() as held:
        # All are locked before any is moved, so that a sweep that is running elsewhere is left whole.
        old = [folder for folder in (*folders.values(), *others) if fresh and folder.files.exists()]
        for folder in old:
            held.enter_context(folder.files.lock("run"))
        for folder in old:
            on_note(f"Moved the earlier run to {folder.move_aside()}.")
    with contextlib.ExitStack() as held:
        for folder in folders.values():
            if isinstance(folder.path, Path):
                folder.files.prepare()
            held.enter_context(folder.files.lock("run"))
            held.enter_context(linked(folder.path, socket))
        if plans.is_sweep:
            held.enter_context(linked((out / plans.name).location, socket, is_sweep=True))
        yield


class _Producer:
    def __init__(self, plans: Plans, out: Files, retry_errors: bool, on_note: OnNote) -> None:
        self._plans, self._out, self._retry_errors, self._on_note = plans, out, retry_errors, on_note
        self._waiting: list[Plan] | None = None
        self._reused = self._retried = 0

    async def submit(self, store: Store, fresh: bool = False) -> None:
        """Submit the runs. If this is interrupted, calling it again goes on where it stopped."""
        plans = self._plans
        if self._waiting is None:
            folders = {plan.spec.name: RunFolder(self._out / plan.spec.name) for plan in plans.runs}
            for folder in folders.values():
                await asyncio.to_thread(take_back, folder)
            if plans.is_sweep:
                others = await asyncio.to_thread(folders_of_sweep, self._out, plans.name, folders)
                await prepare_sweep(store, plans, [*folders.values(), *others], fresh)
            self._waiting = list(plans.runs)
        while self._waiting:
            submission = await self._submit(store, self._waiting[0], fresh)
            self._retried += await retry_run(store, self._waiting[0].spec.name) if self._retry_errors else 0
            self._reused += submission.reused
            del self._waiting[0]
        resumed = f"; reusing {self._reused - self._retried} results" if self._reused else ""
        retrying = f", retrying {self._retried}" if self._retried else ""
        self._on_note(f"{plans.describe()}{resumed}{retrying}.")
        if self._reused - self._retried == plans.total:
            self._on_note("Nothing is left to run. If the agent has changed, add --fresh.")

    async def _submit(self, store: Store, plan: Plan, fresh: bool = False) -> Submission:
        return await submit(store, plan, RunFolder(self._out / plan.spec.name), fresh)

    async def wait(self, store: Store, on_progress: OnProgress) -> list[RunStatus]:
        if self._waiting != []:
            await self.submit(store)
        plans = {plan.spec.name: plan for plan in self._plans.runs}
        specs = [plan.spec for plan in plans.values()]
        return await wait_until_done(
            store, specs, lambda run, _: self._submit(store, plans[run]), on_progress, self._on_note
        )


async def _until_done(waiting: Coroutine[Any, Any, list[RunStatus]], stages: LocalStages) -> list[RunStatus]:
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
