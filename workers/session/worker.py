"""The session worker: an RQ worker that holds many rollouts at once on one event loop."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from typing import Literal

from ...pipeline.redis.clients import SessionClient
from ...pipeline.redis.specs import UnreadableSpec
from ...pipeline.redis.store import RedisAway
from ...schemas.encoding import decode
from ...schemas.job import Job, RunSpec
from ...schemas.task import Task
from ..gateway.journal import Journal
from ..gateway.server import Gateway
from ..host import disk
from ..memory import WorkerMemory
from ..redaction import Redactor
from ..rollout.agent import warnings_of
from ..rollout.rollout import Rollout
from ..rollout.start_limiter import StartLimiter
from ..runtimes.remote.accounts import workers_accounts
from ..worker import CrashIsolation, ModelCalls, Worker, ids
from .events import EventBuffer
from .journal_writer import JournalWriter
from .prefetch import Prefetcher
from .publisher import Publisher
from .remote_boxes import RemoteBoxes

log = logging.getLogger(__name__)

TAKE_AT_ONCE = 32

Interruption = Literal["cancelled", "lost", "handed_back"]


@dataclass
class _Attempt:
    job: Job
    events: EventBuffer
    redactor: Redactor
    rollout: Rollout | None = None
    work: "asyncio.Task[None] | None" = None
    interruption: Interruption | None = None

    @property
    def is_unanswered(self) -> bool:
        """Whether no model has answered yet. That is not known of an agent that brings its own model."""
        return not self.rollout or bool(self.rollout.traces[0].agent.config.model and not self.events.has_model_answer)

    def interrupt(self, reason: Interruption) -> None:
        if not self.interruption:
            self.interruption = reason
            if self.work:
                self.work.cancel()


class SessionWorker(Worker[SessionClient]):
    def __init__(self, client: SessionClient, concurrency: int, max_recorded_bytes: int | None = None) -> None:
        super().__init__(client)
        self._memory = WorkerMemory(max_recorded_bytes)
        self._concurrency = concurrency
        self._attempts: dict[Job, _Attempt] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._gateway = Gateway(client.calls)
        self._gateway_is_up = asyncio.Event()
        self._publisher = Publisher(client, self._first_version)
        self._isolation = CrashIsolation()
        self._start_limiter = StartLimiter(on_clear=self.wake)
        self._prefetcher = Prefetcher(client)
        self._remote_boxes = RemoteBoxes(client)
        self._warned: set[str] = set()

    @property
    def busy(self) -> int:
        return len(self._attempts)

    @property
    def model_calls(self) -> ModelCalls | None:
        return self._gateway.endpoints

    async def run(self) -> None:
        async with self._gateway, self._remote_boxes.running():
            self._gateway_is_up.set()
            publisher = asyncio.create_task(self._publisher.run())
            # It ends by itself only through a bug. The worker then hands its work back and exits, to be restarted.
            publisher.add_done_callback(lambda _: publisher.cancelled() or self.stop(0))
            try:
                await super().run()
                if publisher.done():
                    publisher.result()
            finally:
                publisher.cancel()
                await self._interrupt_all("lost")
                await self._prefetcher.close()

    async def step(self, take_more: bool) -> bool:
        free = min(self._concurrency - self.busy, TAKE_AT_ONCE)
        # While agents are waiting to start here, take no jobs. Other workers can have them, or this one takes a batch
        # later.
        if not take_more or free <= 0 or self._start_limiter.waiting:
            return False
        if not self._memory.has_room or not disk.has_room():
            return False
        jobs, suspect = await self.client.take(free, suspect=self._isolation.is_free(self._attempts))
        self._isolation.begin(suspect)
        for job in jobs:
            self.start(job)
        return len(jobs) == free

    def start(self, job: Job) -> None:
        redactor = Redactor()
        attempt = self._attempts[job] = _Attempt(job, self._publisher.open(job, redactor), redactor)
        task = asyncio.create_task(self._serve(attempt))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def renew(self) -> None:
        attempts = list(self._attempts.values())
        unanswered = {attempt.job for attempt in attempts if attempt.is_unanswered}
        verdicts = await self.client.renew([attempt.job for attempt in attempts], unanswered)
        for attempt, verdict in zip(attempts, verdicts, strict=True):
            if verdict != "held":
                attempt.interrupt(verdict)

    async def hand_back(self) -> None:
        await self._interrupt_all("handed_back")

    async def _interrupt_all(self, reason: Interruption) -> None:
        self.client.store.patient = False
        for attempt in self._attempts.values():
            attempt.interrupt(reason)
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _serve(self, attempt: _Attempt) -> None:
        job = attempt.job
        workers_accounts.set(self._remote_boxes.accounts)
        try:
            with self._memory.share():
                outcome = await self._attempt(attempt)
            self.handled[outcome] += 1
            level = logging.WARNING if outcome == "fenced" else logging.INFO
            log.log(level, "Attempt %d: %s", job.attempt, outcome.replace("_", " "), extra=ids(job))
        except RedisAway as error:
            log.warning("%s. The rollout runs again when its lease expires.", error, extra=ids(job))
        except Exception:
            log.exception("Cannot handle the job. It counts as lost when its lease expires.", extra=ids(job))
        finally:
            del self._attempts[job]
            self._publisher.close(job)
            self.wake()
            self.wake_next_stage()

    async def _attempt(self, attempt: _Attempt) -> str:
        """Run the rollout and commit it. Return the outcome; "fenced" means that this worker no longer owns the job."""
        job = attempt.job
        await self._gateway_is_up.wait()
        try:
            spec = await self.client.specs.get(job.run, job.uid, job.spec_version)
        except UnreadableSpec:
            await self.client.hand_back(job, [])
            return "handed_back"
        if not spec:
            return "fenced"
        self._warn_once(spec, job)
        task = Task.model_validate(decode(job.task))
        journal, writer = None, JournalWriter(self.client, job)
        if spec.config.gateway.journal:
            stored = await self.client.kept_calls(job) if job.attempt > 1 else []
            journal = Journal(stored, writer.save, attempt.redactor)
        rollout = Rollout(
            spec, job, task, self._gateway, attempt.events, attempt.redactor, self._start_limiter, journal
        )
        rollout.worker = rollout.traces[0].rollout.worker = self.client.name
        if not attempt.interruption:
            attempt.rollout, attempt.work = rollout, asyncio.create_task(rollout.run())
            self._prefetcher.look_ahead(spec, task)
            await asyncio.wait([attempt.work])
            if not attempt.work.cancelled():
                attempt.work.result()
        await writer.flush()
        trace, events = rollout.traces[0], attempt.events.pending(last=True)
        if attempt.interruption == "lost":
            return "fenced"
        # A rollout that completed before the interruption is committed as usual.
        if not trace.is_completed and attempt.interruption == "handed_back":
            await self.client.hand_back(job, events)
            return "handed_back"
        if not trace.is_completed and not rollout.remedy:
            for seat in rollout.traces:
                seat.mark_cancelled("The run or the group was cancelled.")
            rollout.lines.clear()
        elif rollout.remedy:
            error = trace.errors[-1]
            level = logging.INFO if rollout.remedy == "rerun" else logging.WARNING
            log.log(level, "Attempt %d: %s: %s", job.attempt, error.type, error.message[:500], extra=ids(job))
        return await self.client.commit(job, events, rollout.traces, rollout.remedy, rollout.lines)

    def _first_version(self, job: Job) -> int | None:
        return rollout.first_version if (rollout := self._attempts[job].rollout) else None

    def _warn_once(self, spec: RunSpec, job: Job) -> None:
        if spec.uid not in self._warned:
            self._warned.add(spec.uid)
            # Ignore a seat that cannot be built: its rollout fails with the reason.
            with contextlib.suppress(Exception):
                for warning in warnings_of(spec.config.env):
                    log.warning(warning, extra={"run": job.run})
