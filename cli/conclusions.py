"""Says in sentences what a comparison or a leaderboard shows. The terminal and the pages use the same ones."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..pipeline.results.comparison import FEW_TASKS
from .formatting import counted, fixed, natural_order

Figures = dict[str, Any]


def p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def verdict(comparison: Figures, first: str, second: str) -> str:
    """Say whether the difference between two runs is real."""
    difference, tasks = comparison["difference"], counted(comparison["paired_tasks"], "paired task")
    if not comparison["paired_tasks"]:
        return "No task has a reward in both runs, so they cannot be compared."
    if difference["p"] is None:
        return "The runs' tasks have the same ids but other content, so neither run is called the better."
    if not comparison["changed"]:
        return f"The runs scored the same on {'the' if comparison['paired_tasks'] == 1 else 'each of the'} {tasks}."
    if difference["is_real"]:
        better, worse = (second, first) if difference["mean"] > 0 else (first, second)
        return f"The difference is real: {better} is better than {worse} ({p_text(difference['p'])}, {tasks})."
    return f"The difference could be chance ({p_text(difference['p'])}, {tasks})."


def tasks_improved(comparison: Figures) -> int:
    return sum(task["second"] > task["first"] for task in comparison["changed"])


def largest_change_first(task: Figures) -> tuple[Any, ...]:
    return -round(abs(task["second"] - task["first"]), 9), natural_order(task["task"])


def few_tasks(count: int) -> list[str]:
    caution = f"With only {counted(count, 'task')} to compare, only a large difference can be told from chance."
    return [caution] if 0 < count < FEW_TASKS else []


def runs_of(board: Figures, task_set: Figures) -> list[Figures]:
    return [run for run in board["runs"] if run["task_set"] == task_set["name"]]


def short_name(board: Figures, run: Figures) -> str:
    """Return the run's name without its sweep's, which every run of the leaderboard starts with."""
    return run["name"].removeprefix(f"{board['sweep']}-") if board["sweep"] else run["name"]


def places(runs: Sequence[Figures], names: Sequence[str]) -> str:
    """Return the rows in which the named runs stand, counted from 1, as in "2, 4-6"."""
    spans: list[list[int]] = []
    for row in (row for row, run in enumerate(runs, 1) if run["name"] in names):
        if spans and spans[-1][-1] == row - 1:
            spans[-1][1:] = [row]
        else:
            spans.append([row])
    return ", ".join("-".join(map(str, span)) for span in spans)


def lead(board: Figures, task_set: Figures) -> str:
    """Say whether the task set's first run is really the best."""
    ranked = [run for run in runs_of(board, task_set) if run["rank"]]
    if len(ranked) < 2:
        return "Only one run has a mean on these tasks." if ranked else "No run has a mean on these tasks."
    best, *others = ranked
    rivals = [short_name(board, run) for run in others if run["name"] not in best["better_than"]]
    if not rivals:
        return f"{short_name(board, best)} is the best: its lead over each other run is real."
    named = ", ".join(rivals) if len(rivals) <= 3 else f"{len(rivals)} of the others"
    stands = "shares" if others[0]["rank"] == 1 else "has"
    return f"{short_name(board, best)} {stands} the highest mean, but is not shown to be better than {named}."


def has_uneven_tasks(board: Figures, task_set: Figures) -> bool:
    """Return whether some runs' means cover tasks that others have not scored."""
    scored = sum(any(mean is not None for mean in means) for means in task_set["means"].values())
    return scored > task_set["common_tasks"] and len(runs_of(board, task_set)) > 1


def cautions(board: Figures, task_set: Figures) -> Iterator[str]:
    runs, common = runs_of(board, task_set), task_set["common_tasks"]
    if unfinished := sum(run["unfinished"] for run in runs):
        yield f"Unfinished: {counted(unfinished, 'rollout')} without a result so far."
    if has_uneven_tasks(board, task_set):
        scored = f"All have scored {counted(common, 'task')}" if common else "No task is scored in all of them"
        yield f"The runs' means cover different tasks, since some rollouts have no score. {scored}."
    if task_set["rewards_differ"]:
        yield "The runs have different rewards, so their means may not measure the same thing."
    yield from few_tasks(common) if len(runs) > 1 else ()


def most_disputed(task_set: Figures) -> list[tuple[str, list[float | None]]]:
    """Return the tasks with their means: first those on which the runs differ most, then the hardest."""

    def order(item: tuple[str, list[float | None]]) -> tuple[Any, ...]:
        known = [mean for mean in item[1] if mean is not None] or [0.0]
        middle = sum(known) / len(known)
        return -round(sum(abs(mean - middle) for mean in known), 9), round(middle, 9), natural_order(item[0])

    return sorted(task_set["means"].items(), key=order)


def interval_text(bounds: Sequence[float] | None) -> str:
    return f"{fixed(bounds[0])} to {fixed(bounds[1])}" if bounds else ""
