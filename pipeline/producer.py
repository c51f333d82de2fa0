"""The producer: puts a run into Redis. Ids are deterministic, so submitting a run again adds only what is missing."""

import asyncio
import copy
import logging
import time
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

from ..configs.errors import UsageError
from ..schemas.job import RunSpec
from .files.base import FolderBusy
from .plan import START_OVER, Plan
from .redis.control import retry_run, was_only_denied
from .redis.lost_runs import find_offer, is_lost
from .redis.producer_client import FolderState, ProducerClient, TaskBatch
from .redis.specs import fetch_spec
from .redis.status import RunStatus, find_run
from .redis.store import Store
from .results.folder import RunFolder
from .results.tracefile import TraceFile
from .spend import Spend
from .tasks.taskset import group_of

log = logging.getLogger(__name__)

BATCH_ROLLOUTS = 500
BATCH_BYTES = 4 * 2**20
CHECK_SECONDS = 5


class _NameTaken(UsageError):
    pass


@dataclass(frozen=True)
class Submission:
    added: int
    reused: int
    """The number of results that already existed."""


async def submit(
    store: Store, plan: Plan, folder: RunFolder | None = None, fresh: bool = False, lost_home: str | None = None
) -> Submission:
    """Queue the rollouts that neither Redis nor the folder has.

    If a folder is given it must exist, and it becomes the run's home: the place where its results are written.
    `lost_home` is for submitting a plan again: the home that its run had, or "" if it had none.
    """
    submission = await _submit(store, plan, folder, fresh, lost_home)
    # A run whose key was wrong from the start has nothing worth keeping, so it goes on like one whose key died later.
    status = await find_run(store, plan.spec.name) if submission.reused else None
    if status and await was_only_denied(store, status):
        retried = await retry_run(store, status.name)
        return Submission(submission.added + retried, max(0, submission.reused - retried))
    return submission


async def refuse_changes(store: Store, plan: Plan, folder: RunFolder | None) -> None:
    """Raise UsageError if `submit` would refuse to resume with this plan. This changes nothing."""
    (trial := copy.copy(plan)).spec = plan.spec.model_copy()
    status = await find_run(store, plan.spec.name)
    _refuse_other_kind(status, plan, fresh=False)
    if folder:
        stored = await asyncio.to_thread(folder.find_spec)
        with closing(folder.open_traces((stored or plan.spec).uid)) as traces:
            async with _write_lock(folder):
                await _continue_folder(trial, stored, folder, traces, status)
            if _is_another_run(status, trial, folder, traces):
                return
    await _join_redis(store, trial, status, replace=False)


async def _continue_folder(
    plan: Plan, stored: RunSpec | None, folder: RunFolder, traces: TraceFile, status: RunStatus | None
) -> None:
    """Read the folder's results, and make the plan go on from them. The caller must hold the folder's write lock."""
    await asyncio.to_thread(traces.catch_up)
    if not stored:
        return
    # Skip the check for changes if the folder has no results and Redis does not have its run. There is nothing to keep
    # consistent then, for example after a mistake in the config.
    if traces.results or (status and status.uid == stored.uid):
        hashes = ((result.task_key, result.task_hash) for result in traces.results.values())
        plan.continue_from(stored, hashes, str(folder.path), _has_scores(traces))
    elif folder.read_spend(stored.uid).is_anything and not stored.changed_settings(plan.spec):
        plan.spec.uid = stored.uid  # It is the same run, so what it has spent still counts.


async def _submit(store: Store, plan: Plan, folder: RunFolder | None, fresh: bool, lost_home: str | None) -> Submission:
    status = await find_run(store, plan.spec.name)
    _refuse_other_kind(status, plan, fresh)
    if folder is None:
        earlier = await _join_redis(store, plan, status, replace=fresh)
        if status and _is_final(status) and status.submitted == plan.total and earlier == plan.spec:
            return Submission(0, status.results)
        if not status and not fresh and lost_home is None:
            lost_home = await _continue_lost(store, plan)
        await _open(store, plan, earlier, lost_home=lost_home)
        return Submission(await _add_tasks(store, plan), status.results if status and earlier else 0)

    stored = await asyncio.to_thread(folder.find_spec)
    with closing(folder.open_traces((stored or plan.spec).uid)) as traces:
        async with _write_lock(folder):
            await _continue_folder(plan, stored, folder, traces, status)
            replace = fresh or _is_another_run(status, plan, folder, traces)
            earlier = await _join_redis(store, plan, status, replace)
            await asyncio.to_thread(folder.write_spec, plan.spec)
            state = _folder_state(folder, traces, stored if stored and stored.uid == plan.spec.uid else None)
            await _open(store, plan, earlier, state)
        # A folder whose run had no result may have just got a new uid.
        traces.uid, reused = plan.spec.uid, len(traces.results)
        return Submission(await _add_tasks(store, plan, (folder, traces)), reused)


async def open_fed(store: Store, plan: Plan, fresh: bool, client: str) -> None:
    """Open a run that a program submits groups to, or join the run with that name if Redis has one."""
    while True:
        status = await find_run(store, plan.spec.name)
        _refuse_other_kind(status, plan, fresh)
        earlier = await _join_redis(store, plan, status, replace=fresh)
        if earlier and earlier.config.rollouts != plan.spec.config.rollouts:
            raise UsageError(f"run {earlier.name!r} has rollouts = {earlier.config.rollouts}; keep it, or {START_OVER}")
        lost_home = None if status or fresh else await _continue_lost(store, plan)
        with suppress(_NameTaken):
            return await _open(store, plan, earlier, client=client, lost_home=lost_home)
        fresh = False  # Another process of the same trainer has just made the run.


async def wait_for_check(store: Store, run: str) -> None:
    """Give a sink time to restore the run's count of rewinds from its folder, if Redis may have lost that."""
    deadline = time.monotonic() + CHECK_SECONDS
    while (status := await find_run(store, run)) and status.unchecked and status.home:
        if not status.holder and time.monotonic() > deadline:
            return
        await asyncio.sleep(0.05)


async def reopen_fed(store: Store, plan: Plan, client: str) -> bool:
    """Open the run again, under its uid, if Redis has lost it. Returns whether it did."""
    if not await is_lost(store, plan.spec.name, plan.spec.uid):
        return False
    offer = await find_offer(store, plan.spec.name, wait=True)
    await _open(store, plan, None, client=client, lost_home=offer.home if offer else "")
    return True


async def _continue_lost(store: Store, plan: Plan) -> str | None:
    """If a sink has an unfinished run of this name that Redis has lost, and the plan may resume it, return its home."""
    if not (lost := await find_offer(store, plan.spec.name, wait=plan.fed)) or plan.fed != (not lost.spec.tasks):
        return None
    try:
        plan.continue_from(lost.spec, lost.task_hashes.items(), lost.home, lost.has_scores)
    except UsageError:
        return None
    log.warning("Redis had lost run %s. It goes on from its results in %s", plan.spec.name, lost.home)
    return lost.home


def _is_final(status: RunStatus) -> bool:
    # Redis may have lost a retry of the failed rollouts, which a sink finds out only if the run is opened.
    return status.done and not status.taskless and not (status.unchecked and status.scored < status.total)


def _refuse_other_kind(status: RunStatus | None, plan: Plan, fresh: bool) -> None:
    if status and status.fed != plan.fed and not fresh:
        source = "a program" if status.fed else "a task file"
        raise UsageError(f"Redis has a run named {status.name!r} whose tasks come from {source}; {START_OVER}")


@asynccontextmanager
async def _write_lock(folder: RunFolder) -> AsyncIterator[None]:
    with ExitStack() as stack:
        for tries_left in reversed(range(300)):
            try:
                stack.enter_context(folder.files.writing())
                break
            except FolderBusy:
                if not tries_left:
                    raise
                await asyncio.sleep(0.1)
        yield


def _is_another_run(status: RunStatus | None, plan: Plan, folder: RunFolder, traces: TraceFile) -> bool:
    """Return whether Redis has a different, finished run with this name, which should be replaced.

    Raises UsageError if that run is unfinished, or if this same run has continued in another folder.
    """
    if not status:
        return False
    if status.uid == plan.spec.uid:
        if status.home != folder.home and (status.holder or not traces.reaches(status.last_written)):
            raise UsageError(f"run {status.name!r} has continued in {status.home}; resume there, or {START_OVER}")
        return False
    if not status.home and not traces.results:
        return False
    if status.closed:
        return True
    raise UsageError(
        f"Redis has another unfinished run named {status.name!r}, with results in {status.home or 'no folder yet'}; "
        f"resume with that folder, or {START_OVER}"
    )


async def _join_redis(store: Store, plan: Plan, status: RunStatus | None, replace: bool) -> RunSpec | None:
    """Continue the run that Redis has under this name and return its spec. With `replace`, delete it instead."""
    if not status:
        return None
    client = ProducerClient(store, status.name, status.uid)
    if replace:
        await client.delete()
        return None
    if earlier := await fetch_spec(store, status.name, status.uid):
        differing = [(key, digest) async for key, digest in client.task_hashes() if plan.hashes.get(key) != digest]
        plan.continue_from(earlier, differing, "Redis", has_scores=bool(status.scored))
    return earlier


def _has_scores(traces: TraceFile) -> bool:
    return any(result.status == "scored" for result in traces.results.values())


def _folder_state(folder: RunFolder, traces: TraceFile, stored: RunSpec | None) -> FolderState:
    rewards = [result.reward for result in traces.results.values() if result.reward is not None]
    spend = folder.read_spend(stored.uid) if stored else Spend()
    has_scores = _has_scores(traces)
    # With no score yet, only the first endpoint, which is the primary seat's, is known to have answered.
    used = list(stored.config.endpoints().values()) if stored else []
    answered = [it.id_for(model) for it, model in (used if has_scores else used[:1] if spend.is_anything else [])]
    return FolderState(folder.home, traces.last_written, sum(rewards), len(rewards), spend, answered)


async def _open(
    store: Store,
    plan: Plan,
    earlier: RunSpec | None,
    folder: FolderState | None = None,
    client: str | None = None,
    lost_home: str | None = None,
) -> None:
    spec = plan.spec
    dropped = [feed for feed in (earlier.config.feeds if earlier else []) if feed not in spec.config.feeds]
    if not await ProducerClient(store, spec.name, spec.uid).open(spec, dropped, folder, client, lost_home):
        raise _NameTaken(f"another producer has just started a run named {spec.name!r}; run this again to join it")


def _batches(plan: Plan) -> Iterator[TaskBatch]:
    rollouts = plan.spec.config.rollouts
    batch, count = TaskBatch(), 0
    for count, task in enumerate(plan.tasks, 1):
        if plan.hashes.get(task.info.key) != task.info.hash:
            raise UsageError(f"{plan.spec.config.taskset.path} changed while it was read; run this again")
        batch.add_task(group_of(task.info.key), task)
        if count == plan.spec.tasks or len(batch.tasks) * rollouts >= BATCH_ROLLOUTS or batch.size >= BATCH_BYTES:
            yield batch
            batch = TaskBatch()
    if count != plan.spec.tasks:
        raise UsageError(f"{plan.spec.config.taskset.path} changed while it was read; run this again")


def _add_stored_results(batch: TaskBatch, rollouts: int, traces: TraceFile) -> None:
    traces.catch_up()
    ids = (f"{group}-{index}" for group, _ in batch.tasks for index in range(rollouts))
    stored = {rollout: traces.results[rollout] for rollout in ids if rollout in traces.results}
    for rollout, result in stored.items():
        if result.status == "scored":
            batch.add_scored(rollout, result.revision)
    for rollout, lines in traces.read([rollout for rollout, it in stored.items() if it.status != "scored"]).items():
        try:
            batch.add_failed(rollout, lines)
        except ValueError as error:
            raise UsageError(f"the stored result of rollout {rollout} is damaged ({error}); delete its line") from None


async def _add_tasks(store: Store, plan: Plan, stored: tuple[RunFolder, TraceFile] | None = None) -> int:
    client, added = ProducerClient(store, plan.spec.name, plan.spec.uid), 0
    for batch in _batches(plan):
        missing: Collection[str] = ()
        # Sinks go on writing. So a result is known to be missing only if Redis had it as written before it was sought.
        for _ in range(2):
            if stored:
                async with _write_lock(stored[0]):
                    await asyncio.to_thread(_add_stored_results, batch, plan.spec.config.rollouts, stored[1])
            if not (reply := await client.add_tasks(batch, bool(stored), missing)):
                log.warning("Run %s was cancelled or replaced while it was being submitted", plan.spec.name)
                return added
            added, missing = added + reply[0], reply[1]
            if not missing:
                break
    return added
