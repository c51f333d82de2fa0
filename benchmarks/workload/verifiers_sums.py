"""The benchmark's task file, as a task set of verifiers."""

import json
import os
from pathlib import Path

import verifiers.v1 as vf
from verifiers.v1.envs.single_agent.env import SingleAgentEnvConfig

__all__ = ["Followups", "Sums"]


class SumData(vf.TaskData):
    answer: int
    followups: tuple[str, ...] = ()


class Sum(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.endswith(f" {self.data.answer}"))


class Followups(vf.Env[SingleAgentEnvConfig]):
    async def run(self, task, agents):
        if not task.data.followups:
            await agents.agent.run(task)
            return
        async with agents.agent.interaction(task) as session:
            await session.turn()
            for prompt in task.data.followups:
                await session.turn(prompt)


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self) -> list[Sum]:
        rows = map(json.loads, Path(os.environ["BENCH_TASKS"]).read_text().splitlines())
        return [Sum(SumData(idx=index, **row), self.config.task) for index, row in enumerate(rows)]
