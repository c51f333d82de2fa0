"""The producer: puts a run into Redis. Ids are deterministic, so submitting a run again adds only what is missing."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..configs.errors import UsageError
from ..configs.git_url import parse_git_url
from ..configs.loading import ConfigSource, load_source
from ..configs.paths import git_cache, is_harbor_folder
from ..configs.run import RunConfig, WireRunConfig
from ..configs.user_files import read_sources
from ..schemas.job import RunSpec
from ..schemas.provenance import Provenance
from ..schemas.task import Task
from .files.base import FolderBusy
from .prices import require_prices
from .provenance import record_provenance
from .redis.control import retry_run, was_only_denied
from .redis.lost_runs import find_offer, is_lost
from .redis.producer_client import FolderState, ProducerClient, TaskBatch
from .redis.specs import fetch_spec
from .redis.status import RunStatus, find_run
from .redis.store import Store
from .results.folder import RunFolder
from .results.tracefile import TraceFile
from .spend import Spend
from .tasks.answers.advice import unsuitable_rewards
from .tasks.checks import check_fit, check_image, name_the_image, refuse_mounting
from .tasks.git_checkouts import check_out
from .tasks.harbor.task_set import HarborTaskSet
from .tasks.prompt_images import unsent_pictures
from .tasks.task_index import TaskIndex
from .tasks.taskset import TaskSet, group_of

log = logging.getLogger(__name__)

BATCH_ROLLOUTS = 500
BATCH_BYTES = 4 * 2**20
SAMPLE_TASKS = 200
CHECK_SECONDS = 5
# These now leave out thinking and prefer a marked answer, which they did not in runs that record no provenance.
READ_REPLIES_ANEW = ("exact", "contains", "numeric", "regex", "judge")
# A trainer's weights change at every step, and these keys may change with them.
NAME_THE_WEIGHTS = ("env.agent.model", "env.agent.sampling.cache_salt")
START_OVER = "use another name, or --fresh to start over"


class _NameTaken(UsageError):
    pass


class Plan:
    """A run whose every task has been read and checked, with nothing yet enqueued."""

    def __init__(self, config: RunConfig, config_dir: Path, fed: bool = False, only: str | None = None) -> None:
        """With `fed`, no tasks are read here: a program submits them later. With `only`, that one task is read."""
        sources = read_sources(config, config_dir)
        if not fed and not config.taskset.path:
            raise UsageError("taskset.path: this key is required; name the file of tasks")
        git_url = parse_git_url(config.taskset.path)
        self._checkout = check_out(git_url) if git_url else None
        self.config, self.fed = _with_path(config, git_url.public) if git_url else config, fed
        if self._checkout:
            config = _with_path(config, str(self._checkout.path))
            for folder in (git_cache(), *self._checkout.path.parents):
                if folder.is_relative_to(git_cache()):
                    refuse_mounting(config, folder, "the tasks")
        self.is_harbor = bool(config.taskset.path) and is_harbor_folder(Path(config.taskset.path))
        check_fit(config, self.is_harbor, fed)
        config, build = name_the_image(config)
        absent = self._checkout.absent if self._checkout else {}
        self.tasks = HarborTaskSet(config, absent) if self.is_harbor else TaskSet(config.taskset, config)
        self.hashes = TaskIndex[str]()
        self.first: Task | None = None
        self.first_with_history: Task | None = None
        self.warnings: list[str] = []
        self._read(() if fed else self.tasks if only is None else [self.tasks.find(only)], config)
        # Only the producer reads skip_unsupported, and a worker of an older release refuses a key that it lacks.
        stored = _with_path(config, self.config.taskset.path).model_dump(exclude={"taskset": {"skip_unsupported"}})
        self.spec = RunSpec(
            uid=uuid.uuid4().hex,
            config=WireRunConfig.model_validate(stored),
            config_dir=str(config_dir),
            sources=sources,
            tasks=len(self.hashes),
            build=build,
            provenance=self._provenance(config, config_dir),
        )
        require_prices(self.spec.config)

    @classmethod
    def load(cls, source: ConfigSource, overrides: Mapping[str, str] | None = None, fed: bool = False) -> Self:
        return cls(*load_source(source, overrides), fed)

    def _read(self, tasks: Iterable[Task], config: RunConfig) -> None:
        sample = []
        for task in tasks:
            check_image(task, config)
            self.hashes[task.info.key] = task.info.hash
            self.first = self.first or task
            self.first_with_history = self.first_with_history or (task if task.info.data.earlier_messages else None)
            sample += [task.info.data] if len(sample) < SAMPLE_TASKS else []
        self.warnings += unsuitable_rewards(sample, config)
        if sample and config.taskset.prompt_images is None:
            self.warnings += unsent_pictures(sample[0].row())
        if isinstance(self.tasks, HarborTaskSet):
            self.warnings += self.tasks.warnings()

    def _provenance(self, config: RunConfig, config_dir: Path) -> Provenance:
        commit, tasks = self._checkout.commit if self._checkout else None, self.tasks
        if isinstance(tasks, HarborTaskSet):
            return record_provenance(config, config_dir, (), commit, tasks.skipped)
        return record_provenance(
            config, config_dir, tasks.files_read, commit or (tasks.source and tasks.source.revision)
        )

    @property
    def total(self) -> int:
        return self.spec.total

    def continue_from(
        self, earlier: RunSpec, task_hashes: Iterable[tuple[str, str]], where: str, has_scores: bool
    ) -> None:
        """Adopt an earlier run's uid, so that this plan resumes it.

        Raises UsageError if a task or a setting that affects the score has changed, or if `rollouts` went down.
        The agent's files may change only while the run has no score, so that an agent that crashed can be mended.
        """
        changes = earlier.changed_settings(self.spec)
        if self.fed and self.config.env.agent.trains:
            changes = [change for change in changes if change.partition(":")[0] not in NAME_THE_WEIGHTS]
        before, now = earlier.provenance, self.spec.provenance
        changes += before.edited_agent_files(now) if before and now and has_scores else []
        skipped = {key: cause for cause, keys in self.spec.skipped_tasks.items() for key in keys}
        for key, digest in task_hashes:
            if self.hashes.get(key) != digest and len(changes) < 10:
                change = f"task {key!r} was {'edited' if key in self.hashes else 'removed'}"
                change = f"task {key!r} is now unsupported: {skipped[key]}" if key in skipped else change
                changes += [change] if change not in changes else []
        if self.spec.config.rollouts < earlier.config.rollouts:
            changes.append(f"rollouts went down from {earlier.config.rollouts} to {self.spec.config.rollouts}")
        if changes and before and now and before.revision and now.revision not in (None, before.revision):
            remedy = f"add @{before.revision} to its name"
            if self._checkout:
                remedy = f'set taskset.path = "{self._checkout.url.pinned(before.revision)}"'
            changes.append(f"the repository has a new revision; to keep the run's, {remedy}")
        if not before and "task '0' was removed" in changes and self.first and self.first.info.data.id:
            changes.append(
                'the run numbered its tasks, and a column now gives their ids; to undo that, set taskset.id = ""'
            )
        if changes:
            listed = "".join(f"\n  {change}" for change in changes)
            raise UsageError(f"run {earlier.name!r} in {where} cannot resume with these changes; {START_OVER}:{listed}")
        reads_replies = any(it.fn in READ_REPLIES_ANEW for it in earlier.config.functions().values())
        if not before and has_scores and reads_replies and self.spec.uid != earlier.uid:
            log.warning(
                "an older release scored the results so far, and its built-in rewards read some replies differently; "
                "to score them all alike, use `rollstream replay` on the finished run"
            )
        self.spec.uid = earlier.uid
        if before and now:
            self.spec.provenance = now.resumed_from(before)


def _with_path(config: RunConfig, path: str) -> RunConfig:
    return config.model_copy(update={"taskset": config.taskset.model_copy(update={"path": path})})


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
            await asyncio.to_thread(traces.catch_up)
            # Skip the check for changes if the folder has no results and Redis does not have its run. There is nothing
            # to keep consistent then, for example after a mistake in the config.
            if stored and (traces.results or (status and status.uid == stored.uid)):
                hashes = ((result.task_key, result.task_hash) for result in traces.results.values())
                plan.continue_from(stored, hashes, str(folder.path), _has_scores(traces))
            elif stored and folder.read_spend(stored.uid).is_anything and not stored.changed_settings(plan.spec):
                plan.spec.uid = stored.uid  # It is the same run, so what it has spent still counts.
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
