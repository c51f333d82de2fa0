"""A session worker without agents. It sends Redis what a real one does, through the same client and publisher."""

import asyncio
import heapq
import itertools
import random
import time
from typing import NamedTuple

from rollstream.pipeline.redis.call_reports import AccountReport, QueueReport
from rollstream.pipeline.redis.clients import SessionClient
from rollstream.pipeline.spend import Spend
from rollstream.workers.gateway.endpoints.pool import SYNC_SECONDS
from rollstream.workers.redaction import Redactor
from rollstream.workers.session.publisher import Publisher
from rollstream.workers.session.worker import TAKE_AT_ONCE
from rollstream.workers.worker import Worker


class Load(NamedTuple):
    sessions: int
    """Of one worker."""
    chunks_a_turn: int
    turn_seconds: float
    rollout_seconds: float


class SimulatedWorker(Worker):
    def __init__(self, store, trace, load):
        """Every rollout ends with a copy of `trace`."""
        super().__init__(SessionClient(store, "rollouts"))
        self.chunks = 0
        self._trace, self._load, self._call = trace, load, trace.calls[0].model_dump()
        self._publisher = Publisher(self.client, lambda _: None)
        self._events, self._turn_ends, self._started = {}, [], itertools.count()
        self._spend, self._run = Spend(), None

    @property
    def busy(self):
        return len(self._events)

    async def run(self):
        async with asyncio.TaskGroup() as self._tasks:
            for loop in (self._publisher.run(), self._report_calls(), self._act(), super().run()):
                self._tasks.create_task(loop)

    async def step(self, take_more):
        free = min(self._load.sessions - self.busy, TAKE_AT_ONCE)
        jobs = (await self.client.take(free))[0] if free else []
        for job in jobs:
            self._run, self._events[job] = (job.run, job.uid), self._publisher.open(job, Redactor())
            # The first rollouts begin part of the way through, as in a fleet that has run for a while.
            left = random.random() if (number := next(self._started)) < self._load.sessions else 1
            turns, part = divmod(left * self._load.rollout_seconds, self._load.turn_seconds)
            heapq.heappush(self._turn_ends, (time.monotonic() + part, number, job, turns))
        return bool(jobs) and len(jobs) == free

    async def renew(self):
        await self.client.renew(list(self._events))

    async def hand_back(self):
        pass

    async def _report_calls(self):
        while True:
            if self._run:
                account = AccountReport(self.client.name, *self._run, self._spend, ["endpoint"])
                await self.client.calls.sync([account], [QueueReport("endpoint", self.busy, 0, False, [], [], [])])
            await asyncio.sleep(SYNC_SECONDS)

    async def _act(self):
        load, sent, began = self._load, 0, time.monotonic()
        while True:
            await asyncio.sleep(0.05)
            now, text = time.monotonic(), f"{time.time():.3f} "
            # If this process falls behind, the chunks that are overdue are sent together.
            due = int((now - began) * load.chunks_a_turn / load.turn_seconds) - sent if load.chunks_a_turn > 1 else 0
            for events in self._events.values() if due else ():
                events.emit_text("agent_message_chunk", text * due)
            sent, self.chunks = sent + due, self.chunks + due * self.busy
            while self._turn_ends and self._turn_ends[0][0] <= now:
                self._end_turn(text, *heapq.heappop(self._turn_ends))

    def _end_turn(self, text, ended_at, number, job, turns_left):
        events, self.chunks = self._events[job], self.chunks + (self._load.chunks_a_turn == 1)
        self._spend.add(0.001, False)
        events.emit("model.call", self._call)
        events.emit_text("agent_message_chunk", text)
        events.emit("turn.ended", {"stop_reason": "end_turn", "reply": "word " * 200})
        if turns_left:
            events.emit("turn.started", {"prompt": "word " * 40})
            heapq.heappush(self._turn_ends, (ended_at + self._load.turn_seconds, number, job, turns_left - 1))
        else:
            self._tasks.create_task(self._commit(job))

    async def _commit(self, job):
        self._trace.rollout.id, self._trace.rollout.run_uid = job.rollout, job.uid
        outcome = await self.client.commit(job, self._events[job].pending(last=True), [self._trace], None)
        self.handled[outcome] += 1
        del self._events[job]
        self._publisher.close(job)
        self.wake()
