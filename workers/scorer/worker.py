"""The scorer worker: reads the `completed` stream, scores each rollout, and writes to the `traces` stream."""

import asyncio
import logging
import time
from collections.abc import Container

from ...pipeline.redis.clients import Completed, ScorerClient
from ...pipeline.redis.specs import UnreadableSpec
from ...pipeline.redis.store import RedisAway
from ...schemas.encoding import decode
from ...schemas.job import Job, RunSpec
from ...schemas.messages import Error
from ...schemas.task import Task, TaskInfo
from ...schemas.trace import CANCELLED, WireTrace, from_lines
from ..failures import RunStopped
from ..worker import LARGE_BATCH_BYTES, POLL_SECONDS, CrashIsolation, ModelCalls, Worker, ids
from .lazy_trace import LazyTrace
from .pool import DEFAULT_PROCESSES
from .scoring import Scoring

log = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 64
MAX_HELD_BYTES = 128 * 2**20

Results = dict[Completed, list[WireTrace] | None]


def traces_of(spec: RunSpec, entry: Completed) -> list[WireTrace]:
    """Return the entry's traces, one for each seat. If it has crashed too many scorers, they say so."""
    seats = _read_seats(spec, entry)
    for trace in seats if entry.scorer_lost else ():
        trace.ok, trace.reward = False, None
        trace.errors.append(Error.model_validate_json(entry.scorer_lost))
    return seats


def _read_seats(spec: RunSpec, entry: Completed) -> list[WireTrace]:
    """If the entry has no traces, or they are unreadable, return a minimal error or cancelled trace."""
    job, unreadable = entry.job, None
    if entry.trace:
        try:
            primary, _, others = entry.trace.strip().partition(b"\n")
            seats = [LazyTrace.of(primary), *(from_lines(others) if others else ())]
            for trace in seats:
                trace.rollout.revision = job.revision
            return seats
        except (ValueError, RecursionError) as error:
            unreadable = Error(type="UnreadableTrace", message=str(error)[:500], stage="scoring")
    try:
        task = Task.model_validate(decode(job.task))
    except ValueError:
        task = Task(info=TaskInfo(key=job.rollout.rpartition("-")[0]))
    trace = spec.new_trace(job, task)
    trace.stop_condition = "error"
    if unreadable:
        trace.errors.append(unreadable)
    elif entry.stop_condition == CANCELLED:
        trace.mark_cancelled(entry.stop_reason or "The group was cancelled.")
    return [trace]


class ScorerWorker(Worker[ScorerClient]):
    def __init__(
        self, client: ScorerClient, concurrency: int = DEFAULT_CONCURRENCY, processes: int = DEFAULT_PROCESSES
    ) -> None:
        super().__init__(client)
        self._concurrency = concurrency
        self._scoring = Scoring(processes, client.calls)
        self._held: dict[Completed, asyncio.Task[list[WireTrace] | None]] = {}
        self._starting = asyncio.Lock()
        self._isolation = CrashIsolation()
        self._caught_up, self._took_at = False, 0.0

    @property
    def busy(self) -> int:
        return len(self._held)

    @property
    def model_calls(self) -> ModelCalls | None:
        return self._scoring.judges and self._scoring.judges.endpoints

    async def run(self) -> None:
        async with self._scoring:
            try:
                await super().run()
            finally:
                await self._cancel_all()

    async def step(self, take_more: bool) -> bool:
        finished = self._finished()
        # The stream was empty at the last poll, so skip this poll and take a larger batch next time.
        skip_poll = finished and self._caught_up and time.monotonic() - self._took_at <= POLL_SECONDS
        entries, suspect = await self._take(finished) if take_more and not skip_poll else ([], None)
        # Score the new batch while Redis stores the finished one and hands out the next. If the new batch has an entry
        # that may crash this worker, store the finished one first.
        if not suspect:
            self._start(entries)
        try:
            await self._publish(finished)
        finally:
            if suspect:
                self._start(entries)
        if finished:
            self.wake_next_stage()
        return False

    async def _take(self, finished: Container[Completed]) -> tuple[list[Completed], Job | None]:
        unfinished = [entry for entry in self._held if entry not in finished]
        size, held = sum(len(entry.trace) for entry in unfinished), [entry.job for entry in unfinished]
        free = 0 if size > MAX_HELD_BYTES else self._concurrency - len(held)
        entries, suspect = await self.client.take(free, held, self._isolation.is_free(held))
        self._caught_up = len(entries) < free and sum(len(entry.trace) for entry in entries) < LARGE_BATCH_BYTES
        self._took_at = time.monotonic()
        self._isolation.begin(suspect)
        return entries, suspect

    def _start(self, entries: list[Completed]) -> None:
        for entry in entries:
            self._held[entry] = asyncio.create_task(self._score(entry))
            self._held[entry].add_done_callback(lambda _: self.wake())

    async def renew(self) -> None:
        if self._held:
            await self.client.renew(self._jobs())

    async def hand_back(self) -> None:
        await self._cancel_all()
        await self._publish(self._finished())
        await self.client.renew(self._jobs(), release=True)

    def _jobs(self) -> list[Job]:
        return [entry.job for entry in self._held]

    async def _cancel_all(self) -> None:
        for task in self._held.values():
            task.cancel()
        await asyncio.gather(*self._held.values(), return_exceptions=True)

    async def _score(self, entry: Completed) -> list[WireTrace] | None:
        """Return the entry's scored traces.

        The list is empty if the run has stopped, is paused, or is for other scorers. None means that scoring could not
        run for another reason.
        """
        job = entry.job
        # Entries start in separate iterations of the event loop, so that requests to Redis go on between them.
        async with self._starting:
            await asyncio.sleep(0)
        try:
            if not (spec := await self.client.specs.get(job.run, job.uid, job.spec_version)):
                return None
            seats = traces_of(spec, entry)
            if not entry.scorer_lost:
                await self._scoring.score_seats(spec, seats)
            return seats
        except (RunStopped, UnreadableSpec):
            return []
        except RedisAway:
            return None
        except Exception:
            log.exception("Cannot handle the entry. It is delivered again when its lease expires.", extra=ids(job))
            return None

    def _finished(self) -> Results:
        return {entry: task.result() for entry, task in self._held.items() if task.done() and not task.cancelled()}

    async def _publish(self, finished: Results) -> None:
        results = [(entry.job, seats) for entry, seats in finished.items() if seats]
        deferred = await self.client.publish(results) if results else set()
        results = [(job, seats) for job, seats in results if job.run not in deferred]
        for entry, seats in finished.items():
            if not seats or entry.job.run not in deferred:
                del self._held[entry]
        if stopped := [entry.job for entry, seats in finished.items() if seats == []]:
            await self.client.renew(stopped, release=True)
        for job, (trace, *_) in results:
            self.handled[trace.status] += 1
            if trace.is_completed and not trace.ok:
                log.warning("%s: %s", trace.errors[-1].type, trace.errors[-1].message[:500], extra=ids(job))
            else:
                log.info("Result: %s, reward %s", trace.status, trace.reward, extra=ids(job))
