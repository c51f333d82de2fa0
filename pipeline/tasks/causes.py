"""Words lists of tasks by cause, briefly enough to read for thousands of tasks."""

from collections.abc import Mapping, Sequence

MAX_CAUSES = 20
MAX_NAMES = 10

ByCause = Mapping[str, Sequence[str]]
"""The ids of the tasks that have each cause. A task may have several."""


def count_tasks(by_cause: ByCause) -> int:
    return len({task for tasks in by_cause.values() for task in tasks})


def commonest_first(by_cause: ByCause) -> list[tuple[str, Sequence[str]]]:
    return sorted(by_cause.items(), key=lambda item: -len(item[1]))


def tasks_counted(count: int) -> str:
    return f"{count:,} task{'' if count == 1 else 's'}"


def some_names(tasks: Sequence[str], most: int = MAX_NAMES) -> str:
    return ", ".join(tasks[:most]) + (f" and {len(tasks) - most:,} more" if len(tasks) > most else "")


def describe_causes(by_cause: ByCause) -> list[str]:
    """Return indented lines: each cause with its count, and under it the first of its tasks."""
    ordered, lines = commonest_first(by_cause), []
    for cause, tasks in ordered[:MAX_CAUSES]:
        lines += [f"  {len(tasks):,} x {' '.join(cause.split())[:600]}", f"      {some_names(tasks)}"]
    if rest := ordered[MAX_CAUSES:]:
        others = list(dict.fromkeys(task for _, tasks in rest for task in tasks))
        lines += [f"  {len(rest):,} more causes, in {tasks_counted(len(others))}", f"      {some_names(others)}"]
    return lines
