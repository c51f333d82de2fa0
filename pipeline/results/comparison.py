"""Compares two runs task by task, and decides whether runs are of the same task set."""

import statistics
from typing import Any, Protocol

from ...configs.errors import UsageError
from ...schemas.job import RunSpec
from .intervals import LEVEL, difference_interval, p_value
from .statistics import Tally, estimate

FEW_TASKS = 30
_SELECTION = {"rows", "include", "exclude", "where", "id"}


class Comparable(Protocol):
    spec: RunSpec

    @property
    def tally(self) -> Tally: ...

    @property
    def task_hashes(self) -> dict[str, int]: ...


def differences(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    """Return the change in each task that has a mean in both. Rounding drops the noise of floating-point sums."""
    return {task: round(after[task] - mean, 12) for task, mean in before.items() if task in after}


def compare(first: Comparable, second: Comparable) -> dict[str, Any]:
    """Compare the second run with the first, task by task, over the tasks that have a reward in both."""
    before, after = first.tally.rewards.means(), second.tally.rewards.means()
    paired, lost = differences(before, after), [_lost(first, after), _lost(second, before)]
    if not paired and not any(lost):
        raise UsageError("the runs have no scored task in common; tasks are paired by their ids")
    changes = list(paired.values())
    bounds = [bound for run in (first, second) for bound in run.tally.bounds()]
    edited = sum(first.task_hashes[task] != second.task_hashes[task] for task in paired)
    # Tasks that are only numbered have the same ids in any two files.
    is_comparable = edited < len(paired) or is_same_task_set(first, second)
    p = p_value(changes) if is_comparable and paired else None
    means = [statistics.fmean(its[task] for task in paired) if paired else None for its in (before, after)]
    interval = difference_interval(changes, max(bounds) - min(bounds))
    return {
        "runs": [{"run": run.spec.name, "name": run.spec.name, **run.tally.summary()} for run in (first, second)],
        "paired_tasks": len(paired),
        "unpaired_tasks": len(first.task_hashes.keys() | second.task_hashes.keys()) - len(paired),
        "edited_tasks": edited,
        "paired_means": means,
        "difference": estimate(changes) | {"interval": interval, "p": p, "is_real": p is not None and p < LEVEL},
        "changed": [
            {"task": task, "first": before[task], "second": after[task]}
            for task in sorted(paired, key=lambda task: (paired[task], task))
            if paired[task]
        ],
        "lost_to_errors": dict(zip(("first", "second"), lost, strict=True)),
        "settings_changed": first.spec.changed_settings(second.spec),
    }


def _lost(run: Comparable, others_means: dict[str, float]) -> list[dict[str, Any]]:
    """Return the tasks that have only errors in the run, with their mean in the other."""
    tasks = sorted(run.tally.failed_tasks() & others_means.keys(), key=lambda task: (-others_means[task], task))
    return [{"task": task, "other": others_means[task]} for task in tasks]


def is_same_task_set(first: Comparable, second: Comparable) -> bool:
    """Return whether two runs, which may be unfinished, have the same tasks. Their prompts' templates may differ."""
    if first.spec.tasks != second.spec.tasks:
        return False
    ids = first.task_hashes.keys() | second.task_hashes.keys()
    if first.spec.tasks and len(ids) > first.spec.tasks:
        return False
    if (source := _source(first.spec)) and source == _source(second.spec):
        return True
    common = first.task_hashes.keys() & second.task_hashes.keys()
    if not common and first.spec.tasks:
        # With no results to go by, the same folder of Harbor tasks is taken to hold the same tasks.
        return not source and _selection(first.spec, "path") == _selection(second.spec, "path")
    return bool(common) and all(first.task_hashes[task] == second.task_hashes[task] for task in common)


def _source(spec: RunSpec) -> tuple[Any, ...] | None:
    """Return what the tasks were read from and how they were chosen, or None if that is not recorded."""
    if not spec.provenance or not spec.provenance.task_files:
        return None
    return sorted(spec.provenance.task_files.values()), _selection(spec)


def _selection(spec: RunSpec, *more: str) -> dict[str, Any]:
    taskset = spec.config.taskset
    # The order decides which tasks are chosen only if there is a limit.
    return taskset.model_dump(include={*_SELECTION, *more, *(["shuffle"] if taskset.limit else [])})
