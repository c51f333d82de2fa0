"""Combines the results of a Harbor task's steps into the trace's `info`."""

import math
from dataclasses import dataclass, field
from typing import Any

from ....schemas.harbor import HarborParts, Step
from ...supervisor.files import Entries
from .artifacts import Recorder


@dataclass
class StepResult:
    step: Step
    stop_condition: str
    verify: dict[str, Any] = field(default_factory=dict)
    files: Entries = field(default_factory=dict)
    """What the tests wrote."""
    artifacts: Entries = field(default_factory=dict)
    gate: str | None = None
    """Why no later step was run."""

    @property
    def verdict(self) -> dict[str, float] | None:
        return None if self.verify.get("timed_out") else self.verify.get("verdict")

    def failed_gate(self) -> str | None:
        if self.verdict is None:
            return "the tests gave no verdict"
        for key, least in self.step.min_reward.items():
            if (reached := self.verdict.get(key, -math.inf)) < least:
                return f"{key} is {reached:g}, below {least:g}" if key in self.verdict else f"the verdict has no {key}"
        return None


def as_info(task: HarborParts, results: list[StepResult], room: int) -> dict[str, Any]:
    """`room` is the bytes that files may take. The tests' files go before the artifacts, and later steps first."""
    recorder, steps = Recorder(room), [{"name": it.step.name, "stop_condition": it.stop_condition} for it in results]
    pairs: list[tuple[StepResult, dict[str, Any]]] = list(zip(results, steps, strict=True))[::-1]
    for result, step in pairs:
        step["verify"] = result.verify | ({"files": files} if (files := recorder.record(result.files)) else {})
    for result, step in pairs:
        step |= {"artifacts": artifacts} if (artifacts := recorder.record(result.artifacts)) else {}
        step |= {"gate": result.gate} if result.gate else {}
    if not task.has_steps:
        return {key: value for key, value in steps[0].items() if key in ("verify", "artifacts") and value}
    return {"verify": _combined(task, results), "steps": steps}


def _combined(task: HarborParts, results: list[StepResult]) -> dict[str, Any]:
    """Return how the last step's tests ended, with the verdict of the whole task."""
    last = results[-1]
    verify = {key: value for key, value in last.verify.items() if key not in ("tests", "test_counts", "failed_collect")}
    verify |= next(({"not_started": it.verify["not_started"]} for it in results if "not_started" in it.verify), {})
    if "no_verdict" in verify:
        verify["no_verdict"] = f"in the step {last.step.name}, {verify['no_verdict']}"
    elif last.verdict is not None and task.strategy == "mean":
        # As in Harbor, the mean is over the steps that ran, and a key that a step's verdict lacks counts as 0.
        verdicts = [it.verdict or {} for it in results]
        keys = dict.fromkeys(key for verdict in verdicts for key in verdict)
        verify["verdict"] = {key: sum(it.get(key, 0) for it in verdicts) / len(verdicts) for key in keys}
    return verify
