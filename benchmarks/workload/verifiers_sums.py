"""The benchmark's task file, as a task set of verifiers."""

import json
import os
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: int


class Sum(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.endswith(f" {self.data.answer}"))


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self) -> list[Sum]:
        rows = map(json.loads, Path(os.environ["BENCH_TASKS"]).read_text().splitlines())
        return [Sum(SumData(idx=index, **row), self.config.task) for index, row in enumerate(rows)]
