"""Ranks the runs of each task set, and finds which of their differences are real."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...schemas.job import RunSpec
from .comparison import differences, is_same_task_set
from .intervals import LEVEL, adjust, p_value
from .statistics import Tally

Figures = dict[str, Any]


@dataclass
class Entry:
    """What a leaderboard needs to know of one run."""

    name: str
    """It differs from the other entries' names, also where their runs have the same one."""
    spec: RunSpec
    tally: Tally
    task_hashes: dict[str, int]
    cost: Mapping[str, float | None]
    tokens: Mapping[str, int]
    seconds: float
    """The time that its rollouts took before scoring, added up."""
    errors_by_cause: list[Figures]


def leaderboard(entries: Sequence[Entry]) -> Figures:
    """Return the runs by task set and best first, a test of each pair within a set, and each task's means."""
    runs, task_sets, comparisons = [], [], []
    for members in _by_task_set(entries):
        means = {entry.name: entry.tally.rewards.means() for entry in members}
        name = _name_task_set(members[0].spec, [it["name"] for it in task_sets])
        ranked, common = _rank(members, means, name)
        order = [run["name"] for run in ranked]
        comparisons += filter(None, (_test(*pair, means) for pair in itertools.combinations(order, 2)))
        ids = sorted({task for entry in members for task in entry.task_hashes})
        rewards = {entry.spec.config.model_dump_json(include={"rewards"}) for entry in members}
        bounds = [bound for entry in members for bound in entry.tally.bounds()]
        task_sets.append(
            {
                "name": name,
                "tasks": members[0].spec.tasks or len(ids),
                "common_tasks": common,
                "bounds": [min(bounds), max(bounds)],
                "rewards_differ": len(rewards) > 1,
                "runs": order,
                "means": {task: [means[run].get(task) for run in order] for task in ids},
            }
        )
        runs += ranked
    by_name = {run["name"]: run for run in runs}
    for pair, adjusted in zip(comparisons, adjust([pair["p"] for pair in comparisons]), strict=True):
        pair |= {"adjusted_p": adjusted, "is_real": adjusted < LEVEL}
        if pair["is_real"]:
            by_name[pair["better"]]["better_than"].append(pair["worse"])
    sweeps = {entry.spec.sweep.name if entry.spec.sweep else None for entry in entries}
    sweep = sweeps.pop() if len(sweeps) == 1 else None
    return {"sweep": sweep, "runs": runs, "task_sets": task_sets, "comparisons": comparisons}


def _by_task_set(entries: Sequence[Entry]) -> list[list[Entry]]:
    sets: list[list[Entry]] = []
    # The run with the most results is the best evidence of what a set holds, so the others are compared with it.
    for entry in sorted(entries, key=lambda entry: -len(entry.task_hashes)):
        if members := next((it for it in sets if is_same_task_set(it[0], entry)), None):
            members.append(entry)
        else:
            sets.append([entry])
    return sorted(sets, key=lambda members: (members[0].spec.config.taskset.path, -members[0].spec.tasks))


def _name_task_set(spec: RunSpec, taken: Sequence[str]) -> str:
    path = Path(spec.config.taskset.path or "submitted tasks")
    names = (path.name, f"{path.parent.name}/{path.name}".lstrip("/"))
    numbered = (f"{path.name} ({number})" for number in itertools.count(2))
    is_other_folder = names[0] in taken and path.stem in ("test", "train", "dev", "validation", "tasks", "data")
    return next(name for name in itertools.chain(names[: 1 + is_other_folder], numbered) if name not in taken)


def _rank(members: Sequence[Entry], means: dict[str, dict[str, float]], task_set: str) -> tuple[list[Figures], int]:
    """Return each run's figures, best first, and the number of tasks that every run with a mean has scored."""
    scored = [set(its) for its in means.values() if its]
    common = set.intersection(*scored) if scored else set()
    runs = [_figures(entry, task_set, means[entry.name], common) for entry in members]
    ranked = [run for run in runs if run["reward"]["mean"] is not None]
    for run in ranked:
        run["rank"] = 1 + sum(_mean(other) > _mean(run) for other in ranked)
    priced = [(run, _mean(run), usd) for run in ranked if (usd := run["per_rollout"]["usd"]) is not None]
    for run, mean, usd in priced:
        as_good = {(other, cost) for _, other, cost in priced if other >= mean and cost <= usd}
        run["is_efficient"] = as_good == {(mean, usd)}
    return sorted(runs, key=lambda run: (run["rank"] or len(runs) + 1, run["errors"], run["name"])), len(common)


def _mean(run: Figures) -> float:
    return round(run["reward"]["mean"], 12)


def _figures(entry: Entry, task_set: str, means: dict[str, float], common: set[str]) -> Figures:
    details, usd = entry.tally.details(), entry.cost["usd"]
    ended, tokens = details["scored"] + details["errors"], entry.tokens.get("input", 0) + entry.tokens.get("output", 0)
    return {
        "name": entry.name,
        "run": entry.spec.name,
        "task_set": task_set,
        "rank": None,
        "values": entry.spec.sweep.values if entry.spec.sweep else {},
        **details,
        "unfinished": max(0, entry.spec.total - details["rollouts"]),
        "common_mean": statistics.fmean(means[task] for task in common) if means and common else None,
        "better_than": [],
        "is_efficient": None,
        "cost": dict(entry.cost),
        "tokens": {kind: entry.tokens.get(kind, 0) for kind in ("input", "cached", "output")},
        "per_rollout": {
            # Failures are paid for too, so they must not make a run look cheap.
            "usd": usd / details["scored"] if usd is not None and details["scored"] else None,
            "tokens": tokens / ended if ended and tokens else None,
            "seconds": entry.seconds / ended if ended and entry.seconds else None,
        },
        "errors_by_cause": entry.errors_by_cause,
    }


def _test(higher: str, lower: str, means: dict[str, dict[str, float]]) -> Figures | None:
    if not (changes := list(differences(means[lower], means[higher]).values())):
        return None
    # On the tasks that both have scored, the run with the lower mean may be the better.
    difference = statistics.fmean(changes)
    better, worse = (higher, lower) if difference >= 0 else (lower, higher)
    pair = {"better": better, "worse": worse, "paired_tasks": len(changes)}
    return pair | {"difference": abs(difference), "p": p_value(changes)}
