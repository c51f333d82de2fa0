"""Statistics over a run. Each task counts as one sample, because the rollouts of a task are not independent."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...schemas.trace import Status
from .intervals import mean_interval


def estimate(values: Sequence[float]) -> dict[str, float | None]:
    """Return the mean and its standard error. Each is None if there are too few values to compute it."""
    mean = statistics.fmean(values) if values else None
    stderr = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"mean": mean, "stderr": stderr}


def pass_at_k(rollouts: int, passes: int, k: int) -> float:
    """Return the chance that at least one of k rollouts, drawn without replacement, passes."""
    return 1 - math.comb(rollouts - passes, k) / math.comb(rollouts, k)


def pass_all_k(rollouts: int, passes: int, k: int) -> float:
    """Return the chance that all of k rollouts, drawn without replacement, pass."""
    return math.comb(passes, k) / math.comb(rollouts, k)


class ByTask:
    """Collects values by task, so that each task's values are averaged before the tasks are."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, task: str, value: float) -> None:
        self.values[task].append(value)

    def means(self) -> dict[str, float]:
        return {task: statistics.fmean(values) for task, values in self.values.items()}

    def estimate(self) -> dict[str, float | None]:
        return estimate(list(self.means().values()))


class Tally:
    """Accumulates the results of a run, or of part of a run, and computes their statistics."""

    def __init__(self) -> None:
        self.rewards = ByTask()
        self._statuses: Counter[Status] = Counter()
        self._unjudged: Counter[str] = Counter()
        self._tasks: set[str] = set()
        self._with_errors: set[str] = set()
        # A flow may give each rollout other rewards, so each is held to its own full marks.
        self._passes: Counter[str] = Counter()
        self._highest_marks = 0.0
        self._passing_has_meaning = True

    def add(self, task: str, status: Status, reward: float | None, full_marks: float) -> None:
        self._statuses[status] += 1
        self._tasks.add(task)
        if status != "scored":
            self._unjudged[task] += 1
            self._with_errors.update([task] if status == "error" else [])
        elif reward is not None:
            self.rewards.add(task, reward)
            self._passes[task] += reward >= full_marks * (1 - 1e-9)
            self._highest_marks = max(self._highest_marks, full_marks)
            self._passing_has_meaning &= full_marks > 0 and reward <= full_marks * (1 + 1e-9)

    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        return {
            "rollouts": self._statuses.total(),
            "scored": self._statuses["scored"],
            "errors": self._statuses["error"],
            "cancelled": self._statuses["cancelled"],
            "reward": self.rewards.estimate(),
            "pass_at_k": self._over_k(pass_at_k),
        }

    def details(self) -> dict[str, Any]:
        return self.summary() | {
            "tasks": len(self._tasks),
            "reward_interval": mean_interval(list(self.rewards.means().values()), *self.bounds()),
            "reward_range": self._possible_range(),
            "pass_all_k": self._over_k(pass_all_k),
            "tasks_at_k": {
                str(k): sum(len(values) >= k for values in self.rewards.values.values()) for k in self._sizes()
            },
        }

    def bounds(self) -> tuple[float, float]:
        """Return the worst and the best possible reward: 0 and full marks, unless a reward lies outside these."""
        known = self.rewards.values.values()
        return min([0.0, *map(min, known)]), max([self._highest_marks, *map(max, known)])

    def failed_tasks(self) -> set[str]:
        """Return the tasks that have an error and no reward."""
        return self._with_errors - self.rewards.values.keys()

    def _sizes(self) -> list[int]:
        """Return the values of k to report pass@k for.

        A rollout passes if it gets full marks. If full marks are not positive, or a reward exceeds them, passing has no
        meaning and the list is empty.
        """
        groups = self.rewards.values.values()
        if not groups or not self._passing_has_meaning:
            return []
        most = max(map(len, groups))
        return [k for k in range(1, most + 1) if k <= 10 or k.bit_count() == 1 or k in (100, most)]

    def _over_k(self, chance: Callable[[int, int, int], float]) -> dict[str, float]:
        outcomes = Counter((len(values), self._passes[task]) for task, values in self.rewards.values.items())
        result = {}
        for k in self._sizes():
            eligible = {outcome: tasks for outcome, tasks in outcomes.items() if outcome[0] >= k}
            result[str(k)] = statistics.fmean([chance(*outcome, k) for outcome in eligible], list(eligible.values()))
        return result

    def _possible_range(self) -> list[float] | None:
        """Return the mean reward if every errored or cancelled rollout had got the worst reward, and if the best."""
        known = self.rewards.values
        if not known:
            return None
        return [
            statistics.fmean(
                statistics.fmean([*known.get(task, ()), *[filler] * self._unjudged[task]])
                for task in known.keys() | self._unjudged.keys()
            )
            for filler in self.bounds()
        ]
