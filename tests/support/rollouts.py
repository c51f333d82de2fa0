"""One rollout in this process: a real agent, box and gateway, and no Redis."""

import json

from rollstream.configs.run import RunConfig, WireRunConfig
from rollstream.schemas import WireTrace
from rollstream.schemas.job import Job, RunSpec
from rollstream.schemas.task import Task, TaskInfo, WireTaskData
from rollstream.workers.gateway.journal import Journal
from rollstream.workers.gateway.server import Gateway
from rollstream.workers.redaction import Redactor
from rollstream.workers.rollout.rollout import Rollout
from rollstream.workers.session.events import EventBuffer

from .project import merge, puppet_seat

BASH = {"harness": {"id": "bash", "command": None, "metadata": None}}


def make_spec(agent=None, sources=None, **changes):
    table = merge({"name": "run", "taskset": {"path": "-"}, "env": {"agent": puppet_seat(**agent or {})}}, changes)
    config = WireRunConfig.model_validate(RunConfig.model_validate(table).model_dump())
    return RunSpec(uid="0" * 32, config=config, config_dir="/nowhere", sources=sources or {}, tasks=1)


def make_trace(spec=None, key="0", index=0, **data):
    job = Job("run", "0" * 32, 1, f"{key}-{index}", 1, 1, "token", b"", b"")
    return (spec or make_spec()).new_trace(
        job, Task(info=TaskInfo(key=key, hash=f"hash-{key}", data=WireTaskData(**data)))
    )


class Attempt:
    def __init__(self, prompt, *followups, data=None, hidden=None, images=(), journal=None, **config):
        """`journal` is a list that stands in for Redis, and that attempts at one rollout share."""
        self.spec = make_spec(**config)
        self._trace = make_trace(self.spec, prompt=prompt, followups=list(followups), **data or {})
        self._task = Task(info=self._trace.task, hidden_files=hidden or {}, images=list(images))
        self._redactor = Redactor()
        self._journal = None if journal is None else Journal(list(journal), journal.append, self._redactor)
        self.buffer = EventBuffer(self._redactor, lambda: None)

    async def run(self):
        async with Gateway() as gateway:
            job = Job.first(self.spec, "0-0")
            rollout = Rollout(self.spec, job, self._task, gateway, self.buffer, self._redactor, None, self._journal)
            try:
                await rollout.run()
            finally:
                self.line, self.remedy = rollout.traces[0].to_json(), rollout.remedy
                self.traces = rollout.traces
                self.trace = WireTrace.model_validate_json(self.line)
        return self

    def __await__(self):
        return self.run().__await__()

    @property
    def error(self):
        assert not self.trace.is_completed
        return self.trace.errors[-1]

    @property
    def replies(self):
        assert self.trace.is_completed, self.trace.errors
        return [turn.reply for turn in self.trace.turns]

    def events(self, kind=None):
        events = [event._replace(data=json.loads(event.data)) for event in self.buffer.pending()]
        return [event for event in events if kind in (None, event.type)]
