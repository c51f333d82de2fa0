"""Prints a leaderboard in the terminal."""

from collections.abc import Iterator

from . import conclusions
from .conclusions import Figures, interval_text, short_name
from .formatting import counted, fixed, number
from .terminal import dollars, one_line, table

TASKS_SHOWN = 8
MAX_RUN_COLUMNS = 16
CAUSES_SHOWN = 2


def describe_leaderboard(board: Figures) -> str:
    parts = [part for task_set in board["task_sets"] for part in _task_set(board, task_set)]
    failures = [
        f"  {short_name(board, run)}: {cause['count']} x {cause['type']}: {one_line(cause['summary'], 160)}"
        for run in board["runs"]
        for cause in run["errors_by_cause"][:CAUSES_SHOWN]
    ]
    parts += ["\n".join(["The commonest errors:", *failures])] if failures else []
    notes = ["Tokens and seconds are for one rollout, and `each` is the cost of a scored one."]
    if any(run["is_efficient"] for run in board["runs"]):
        notes.append("* No run with as high a mean is known to cost less.")
    if count := len(board["comparisons"]):
        notes.append(f"`beats` lists the rows that are really worse, allowing for {counted(count, 'comparison')}.")
    if len(board["task_sets"]) > 1:
        notes.append("Runs of different task sets are not ranked against each other.")
    return "\n\n".join([*parts, "\n".join(notes)])


def _task_set(board: Figures, task_set: Figures) -> Iterator[str]:
    runs = conclusions.runs_of(board, task_set)
    rows = [_row(board, runs, run) | {"": row} for row, run in enumerate(runs, 1)]
    hidden = {"cancelled"} if not any(run["cancelled"] for run in runs) else set()
    hidden |= set() if conclusions.has_uneven_tasks(board, task_set) else {"common tasks"}
    columns = ["", *(name for name in rows[0] if name and name not in hidden)]
    lines = [
        f"{task_set['name']}: {counted(task_set['tasks'], 'task')}",
        table([columns, *([row[name] for name in columns] for row in rows)]),
        conclusions.lead(board, task_set),
        *conclusions.cautions(board, task_set),
    ]
    yield "\n".join(lines)
    disputed = [(task, means) for task, means in conclusions.most_disputed(task_set) if len(set(means) - {None}) > 1]
    if disputed:
        shown = min(len(runs), MAX_RUN_COLUMNS)
        cells = [[task, *("-" if it is None else number(it) for it in means[:shown])] for task, means in disputed]
        heading = f"The runs differ on {counted(len(disputed), 'task')}. The largest differences, by row:"
        yield "\n".join([heading, table([["task", *range(1, shown + 1)], *cells[:TASKS_SHOWN]])])


def _row(board: Figures, runs: list[Figures], run: Figures) -> dict[str, object]:
    each, usd = run["per_rollout"], run["cost"]["usd"]
    return {
        "run": short_name(board, run),
        "mean": fixed(run["reward"]["mean"]) or "none",
        "95% interval": interval_text(run["reward_interval"]),
        "common tasks": fixed(run["common_mean"]),
        "beats": conclusions.places(runs, run["better_than"]),
        "scored": run["scored"],
        "errors": run["errors"],
        "cancelled": run["cancelled"],
        "cost": "unknown" if usd is None else dollars(usd),
        "each": "" if each["usd"] is None else dollars(each["usd"]) + (" *" if run["is_efficient"] else ""),
        "tokens": "" if each["tokens"] is None else f"{each['tokens']:,.0f}",
        "seconds": "" if each["seconds"] is None else f"{each['seconds']:,.1f}",
    }
