"""The stages' transitions, called one at a time, so that a test can stop between any two."""

import json

from rollstream.configs import load_config
from rollstream.pipeline.producer import Plan, submit
from rollstream.pipeline.redis.clients import ScorerClient, SessionClient, SinkClient
from rollstream.pipeline.redis.status import get_run
from rollstream.schemas.messages import Error, ModelCall
from rollstream.schemas.task import Task
from rollstream.workers.scorer.worker import traces_of


class Pipeline:
    def __init__(self, store, project):
        self.store, self.project = store, project
        self.session, self.scorer, self.sink = self.new_session(), ScorerClient(store), SinkClient(store)

    def new_session(self, lease=30, queue="rollouts"):
        return SessionClient(self.store, queue, lease)

    async def submit(self, tasks, name="run", folder=None, fresh=False, **config):
        path = self.project.config(["say('ok')"] * tasks if isinstance(tasks, int) else tasks, name, **config)
        return await submit(self.store, Plan(load_config(path), path.parent), folder, fresh)

    async def take(self, count=1, worker=None, **options):
        return (await (worker or self.session).take(count, **options))[0]

    async def commit(self, job, remedy=None, events=(), padding=0):
        spec = await self.session.specs.get(job.run, job.uid, job.spec_version)
        trace = spec.new_trace(job, Task.model_validate_json(job.task))
        trace.is_completed, trace.info = not remedy, {"padding": "x" * padding}
        trace.errors += [Error(type="Failure", message="it failed")] if remedy else []
        return await self.session.commit(job, events, [trace], remedy)

    async def reject(self, job, message, answered=0):
        """Commit an attempt whose model answered that many calls, and then refused one."""
        spec = await self.session.specs.get(job.run, job.uid, job.spec_version)
        trace = spec.new_trace(job, Task.model_validate_json(job.task))
        trace.errors.append(Error(type="ProviderRejected", message=message, status_code=400))
        trace.calls = [*[ModelCall()] * answered, ModelCall(error=trace.errors[-1])]
        return await self.session.commit(job, (), [trace], "none")

    async def score(self, entries=None):
        """Publish results as a scorer does, with a reward of 1 for finished work."""
        results = []
        for entry in entries or (await self.scorer.take(1000))[0]:
            [trace] = traces_of(
                await self.scorer.specs.get(entry.job.run, entry.job.uid, entry.job.spec_version), entry
            )
            trace.ok = trace.is_completed and not entry.scorer_lost
            trace.reward = 1.0 if trace.ok else None
            results.append((entry.job, [trace]))
        await self.scorer.publish(results)
        return len(results)

    async def store_all(self):
        """Acknowledge as a sink does, and return the traces."""
        traces = []
        for run in await self.sink.survey():
            await self.sink.hold(run)
            entries = (await self.sink.take(run, "here", 10_000)).entries
            await self.sink.acknowledge(run, entries, None)
            await self.sink.finish(run, (await self.sink.take(run, "here", 1)).edition)
            traces += [json.loads(entry.line) for entry in entries]
        return traces

    async def work(self, count=1000, **options):
        jobs = await self.take(count)
        for job in jobs:
            await self.commit(job, **options)
        return jobs

    async def end_delays(self, name="run"):
        """Make the retries that are waiting due now."""
        key = f"rollstream:{name}:delayed"
        await self.store.redis.zadd(key, dict.fromkeys(await self.store.redis.zrange(key, 0, -1), 0))

    async def counts(self, name="run"):
        return (await get_run(self.store, name)).counts()

    async def entries(self, stream, name="run"):
        found = await self.store.redis.xrange(f"rollstream:{name}:{stream}")
        return [{key.decode(): value.decode() for key, value in fields.items()} for _, fields in found]
