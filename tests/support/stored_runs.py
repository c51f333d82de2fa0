"""Writes runs' folders in process, with results of every kind that a list of runs or a run's page shows."""

import time

from rollstream.pipeline.results.folder import RunFolder
from rollstream.schemas.messages import Error, ModelCall, Span, Usage
from rollstream.schemas.trace import Reward, Turn

from .rollouts import make_spec, make_trace


class StoredRun:
    def __init__(self, path, tasks, sweep=None, **config):
        self.spec = make_spec(**config)
        self.spec.tasks, self.spec.sweep = tasks, sweep
        path.mkdir(parents=True)
        self.folder = RunFolder(path)
        self.folder.write_spec(self.spec)
        self.folder.traces_path.touch()

    def score(self, task, reward, reply="ok", index=0):
        trace = self._trace(task, index, reply)
        trace.ok, trace.reward, trace.rewards = True, reward, {"r": Reward(score=reward, weight=1)}
        usage = Usage(prompt_tokens=900, cached_input_tokens=100, completion_tokens=50, reasoning_tokens=30)
        trace.calls = [ModelCall(usage=usage)]
        self._store(trace)

    def crash(self, task, code, stderr, index=0):
        trace = self._trace(task, index, "")
        message = f"the agent exited with code {code}; its stderr ends:\n{stderr}"
        trace.errors = [Error(type="AgentCrashed", message=message)]
        self._store(trace)

    def cancel(self, task):
        (trace := make_trace(self.spec, task)).mark_cancelled("The run was cancelled.")
        self._store(trace)

    def _trace(self, task, index, reply):
        trace = make_trace(self.spec, task, index)
        trace.turns = [Turn(prompt="What is it?", reply=reply)]
        trace.timing.agent = Span(start=time.time() - 2, end=time.time())
        return trace

    def _store(self, trace):
        with self.folder.traces_path.open("ab") as file:
            file.write(trace.to_json() + b"\n")
