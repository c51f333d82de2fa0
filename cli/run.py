"""`rollstream run`"""

import asyncio
import contextlib
import logging
import shlex
import signal
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from ..configs.errors import UsageError
from ..configs.loading import find_config
from ..pipeline.producer import Plan, submit
from ..pipeline.redis.control import retry_run
from ..pipeline.redis.keys import run_key
from ..pipeline.redis.status import RunStatus
from ..pipeline.redis.store import Store, connect
from ..pipeline.results.folder import RunFolder
from ..pipeline.results.report import Report
from ..pipeline.tasks.checks import refuse_mounting
from ..workers.runtimes.mounts import hide, hide_socket
from .exits import Exit, exit_status
from .local_stages import LocalStages
from .logs import set_up_logging
from .planning import check_host, check_rewards, make_plan, show_plan
from .private_link import linked
from .private_redis import find_server, private_redis
from .progress import watch_progress
from .report import headline
from .startup import run_with_children
from .terminal import say, show


def run(
    config: str,
    overrides: Mapping[str, str],
    url: str | None,
    out: Path,
    fresh: bool,
    dry_run: bool,
    retry_errors: bool,
    fail_under: float | None,
    workers: int,
) -> int:
    set_up_logging()
    # Failed rollouts are summed up at the end, by cause.
    for stage in ("session", "scorer"):
        logging.getLogger(f"rollstream.workers.{stage}").setLevel(logging.ERROR)
    plan = make_plan(config, overrides)
    folder = RunFolder(out / plan.spec.name)
    refuse_mounting(plan.config, out, "the results")
    hide(out, find_config(config))
    hide_socket(url)

    async def work() -> RunStatus | None:
        await check_rewards(plan.spec, scored_here=not dry_run)
        if dry_run:
            return None
        check_host(plan.spec)
        async with _redis_for(folder.path, url, workers) as (store, address, socket):
            with _claim(folder, fresh), linked(folder.path, socket):
                await _submit(store, plan, folder, fresh, retry_errors)
                return await _until_done(store, plan, LocalStages(store, address, plan.spec.config, out, workers))

    status = run_with_children(work())
    if dry_run:
        show_plan(plan)
        return Exit.OK
    if not status:
        say(f"Interrupted. The results so far are in {folder.path}; run the same command, without --fresh, to go on.")
        return Exit.INTERRUPTED
    figures = Report(folder).figures()
    show(f"{headline(figures)}\nTraces: {folder.traces_path}")
    reader = shlex.join(["rollstream", "show", str(folder.path), *(["--errors"] if figures["errors"] else [])])
    browser = shlex.join(["rollstream", "dashboard", *([] if out == Path("runs") else [str(out)])])
    say(f"Read them with `{reader}` or `{browser}`.")
    if failures := figures["errors"] + figures["cancelled"]:
        say(f"{status.stop}\nAdd --retry-errors to run again the {failures} that have no score.".lstrip())
    return exit_status(failures, figures["reward"]["mean"], fail_under)


@contextlib.asynccontextmanager
async def _redis_for(
    folder: Path, url: str | None, workers: int
) -> AsyncIterator[tuple[Store, str | None, str | None]]:
    """Yields the store, its URL, and its socket if it is private."""
    socket = None
    async with contextlib.AsyncExitStack() as stack:
        if not url and (server := find_server()):
            url, socket = await stack.enter_async_context(private_redis(server))
            client = "valkey-cli" if server.endswith("valkey-server") else "redis-cli"
            say(f"Watch: {client} -s {shlex.quote(socket)} XREAD BLOCK 0 STREAMS {run_key(folder.name, 'events')} 0")
            say(f"   or: {shlex.join(['rollstream', 'tail', str(folder)])}")
        if url:
            yield await stack.enter_async_context(connect(url)), url, socket
            return
        if workers > 1:
            raise UsageError("--workers needs a real Redis; install redis-server or valkey-server, or pass --redis URL")
        say("No redis-server on PATH, so this run uses fakeredis: no outside readers, and no more workers.")
        yield await stack.enter_async_context(Store.in_process()), None, None


@contextlib.contextmanager
def _claim(folder: RunFolder, fresh: bool) -> Iterator[None]:
    if fresh and folder.path.exists():
        with folder.lock("run"):
            say(f"Moved the earlier run to {folder.move_aside()}.")
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock("run"):
        yield


async def _submit(store: Store, plan: Plan, folder: RunFolder, fresh: bool, retry_errors: bool) -> None:
    submission = await submit(store, plan, folder, fresh)
    retried = await retry_run(store, plan.spec.name) if retry_errors else 0
    resumed = f"; reusing {submission.reused - retried} results" if submission.reused else ""
    say(f"Run {plan.spec.name}: {plan.total} rollouts{resumed}{f', retrying {retried}' if retried else ''}.")
    if submission.reused - retried == plan.total:
        say("Nothing is left to run. If the agent has changed, add --fresh.")


async def _until_done(store: Store, plan: Plan, stages: LocalStages) -> RunStatus | None:
    """None if a signal came first."""
    interrupted, hurry = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: (hurry if interrupted.is_set() else interrupted).set()
        )
    progress = asyncio.create_task(watch_progress(store.with_patience(), plan.spec.name, plan.spec.uid))
    signalled = asyncio.create_task(interrupted.wait())
    try:
        ended, _ = await asyncio.wait([progress, signalled, *await stages.start()], return_when=asyncio.FIRST_COMPLETED)
    finally:
        progress.cancel()
        signalled.cancel()
        await stages.stop(hurry)
    for task in ended:
        task.result()
    return progress.result() if progress in ended else None
