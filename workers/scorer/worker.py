"""The scorer worker: from the `completed` stream to the `traces` stream."""

import asyncio
import logging

from pydantic import ValidationError

from ...pipeline.stages import Completed, ScorerMember
from ...pipeline.store import RedisAway
from ...schemas.encoding import decode
from ...schemas.job import Job, RunSpec
from ...schemas.messages import Error
from ...schemas.task import Task, TaskInfo
from ...schemas.trace import CANCELLED, WireTrace
from ..worker import Probation, Worker, ids
from .pool import DEFAULT_PROCESSES
from .scoring import Scoring

log = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 64
MAX_HELD_BYTES = 128 * 2**20


def trace_of(spec: RunSpec, entry: Completed) -> WireTrace:
    """The entry's trace, or a bare one for a rollout that ended without any."""
    job, unreadable = entry.job, None
    if entry.trace:
        try:
            trace = WireTrace.model_validate_json(entry.trace)
        except ValidationError as error:
            unreadable = Error(type="UnreadableTrace", message=error.errors()[0]["msg"], stage="scoring")
        else:
            trace.rollout.revision = job.revision
            return trace
    try:
        task = Task.model_validate(decode(job.task)).info
    except ValueError:
        task = TaskInfo(key=job.rollout.rpartition("-")[0])
    trace = spec.new_trace(job, task)
    trace.stop_condition = "error"
    if unreadable:
        trace.errors.append(unreadable)
    elif entry.stop_condition == CANCELLED:
        trace.mark_cancelled(entry.stop_reason or "The run was cancelled.")
    return trace


class ScorerWorker(Worker[ScorerMember]):
    def __init__(
        self, member: ScorerMember, concurrency: int = DEFAULT_CONCURRENCY, processes: int = DEFAULT_PROCESSES
    ) -> None:
        super().__init__(member)
        self._concurrency = concurrency
        self._scoring = Scoring(processes)
        self._held: dict[Completed, asyncio.Task[WireTrace | None]] = {}
        self._probation = Probation()

    @property
    def busy(self) -> int:
        return len(self._held)

    async def run(self) -> None:
        async with self._scoring:
            try:
                await super().run()
            finally:
                await self._cancel_all()

    async def step(self, take_more: bool) -> bool:
        published = await self._publish_finished()
        if not take_more:
            return published
        crowded = sum(len(entry.trace) for entry in self._held) > MAX_HELD_BYTES
        held = self._jobs()
        free = 0 if crowded else self._concurrency - self.busy
        entries, suspect = await self.member.take(free, held, self._probation.is_free(held))
        self._probation.begin(suspect)
        for entry in entries:
            self._held[entry] = asyncio.create_task(self._score(entry))
            self._held[entry].add_done_callback(lambda _: self.wake())
        return published or bool(entries)

    async def renew(self) -> None:
        if self._held:
            await self.member.renew(self._jobs())

    async def hand_back(self) -> None:
        await self._cancel_all()
        await self._publish_finished()
        await self.member.renew(self._jobs(), release=True)

    def _jobs(self) -> list[Job]:
        return [entry.job for entry in self._held]

    async def _cancel_all(self) -> None:
        for task in self._held.values():
            task.cancel()
        await asyncio.gather(*self._held.values(), return_exceptions=True)

    async def _score(self, entry: Completed) -> WireTrace | None:
        job = entry.job
        try:
            if not (spec := await self.member.specs.get(job.run, job.uid, job.spec_version)):
                return None
            trace = trace_of(spec, entry)
            await self._scoring.score(spec, trace)
            return trace
        except RedisAway:
            return None
        except Exception:
            log.exception("Cannot handle the entry. It is delivered again when its lease expires.", extra=ids(job))
            return None

    async def _publish_finished(self) -> bool:
        finished = {entry: task.result() for entry, task in self._held.items() if task.done() and not task.cancelled()}
        results = [(entry.job, trace) for entry, trace in finished.items() if trace]
        if results:
            await self.member.publish(results)
        for entry in finished:
            del self._held[entry]
        for job, trace in results:
            self.handled[trace.status] += 1
            if trace.is_completed and not trace.ok:
                log.warning("%s: %s", trace.errors[-1].type, trace.errors[-1].message[:500], extra=ids(job))
            else:
                log.info("Result: %s, reward %s", trace.status, trace.reward, extra=ids(job))
        return bool(finished)
