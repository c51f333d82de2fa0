"""Prints the figures of one run, or the comparison of two."""

import statistics
from collections.abc import Sequence
from typing import Any

from ..pipeline.files.base import Location
from ..pipeline.results.notices import NOTICES
from ..pipeline.results.report import UNSPENT
from ..pipeline.tasks.causes import count_tasks, some_names, tasks_counted
from .conclusions import few_tasks, largest_change_first, tasks_improved, verdict
from .formatting import counted, number
from .terminal import dollars, one_line, table

CHANGED_SHOWN = 20

Figures = dict[str, Any]


def _number(value: float | None, sign: str = "") -> str:
    """Give four decimals, or more if those would show the value as a whole number that it is not."""
    if value is None:
        return "none"
    return number(value, sign) if round(value, 4) == round(value) != round(value, 12) else f"{value:{sign}.4f}"


def _estimate(estimate: Figures, sign: str = "") -> str:
    spread = "" if estimate["stderr"] is None else f" +/- {_number(estimate['stderr'])}"
    return _number(estimate["mean"], sign) + spread


def _between(bounds: Sequence[float] | None, sign: str = "") -> str:
    return f"{_number(bounds[0], sign)} to {_number(bounds[1], sign)}" if bounds else "none"


def _counts(figures: Figures) -> str:
    return f"{figures['scored']} scored, {counted(figures['errors'], 'error')}, {figures['cancelled']} cancelled"


def headline(figures: Figures) -> str:
    """Return the mean reward, together with the rollouts that it leaves out and any cautions about it."""
    lines = [
        f"{figures['run']}: {counted(figures['rollouts'], 'rollout')} of {counted(figures['tasks'], 'task')}; "
        + _counts(figures),
        f"Mean reward: {_estimate(figures['reward'])}"
        + (" (standard error over tasks)" if figures["reward"]["stderr"] is not None else ""),
    ]
    if (cost := figures["cost"])["usd"] is not None:
        shares = {"on attempts without a result": cost["discarded_usd"], "estimated": cost.get("estimated_usd")}
        parts = [f"{dollars(usd)} {what}" for what, usd in shares.items() if usd]
        lines.append(f"Cost: {dollars(cost['usd'])}" + (f" ({'; '.join(parts)})" if parts else ""))
    if figures["unfinished"]:
        lacking = counted(figures["unfinished"], "more rollout has", "more rollouts have")
        lines.append(f"Unfinished: {lacking} no result, and no part in these figures")
    if count := figures["scored_without_model_calls"]:
        lines.append(f"Caution: {count} scored rollouts never called the model; does the agent use OPENAI_BASE_URL?")
    lines += [
        f"No answer: {key} found none in {count} of the {figures['scored']} scored replies, and gave them 0"
        for key, count in figures["scored_without_answer"].items()
        if count
    ]
    lines += [
        f"Caution: in {it['count']} scored rollouts {NOTICES[it['kind']]}, as in {it['rollout']}: "
        + one_line(it["example"], 300)
        for it in figures["notices"]
    ]
    if count := count_tasks(figures["skipped_tasks"]):
        lines.append(f"Skipped as unsupported, and not in these figures: {tasks_counted(count)}")
    if spent := figures["stop_conditions"].keys() - UNSPENT:
        counts = ", ".join(f"{figures['stop_conditions'][stop]} x {stop}" for stop in sorted(spent))
        lines.append(f"Stopped early, and scored on what they left: {counts}")
    if figures["reward_range"] and figures["errors"] + figures["cancelled"]:
        lines.append(f"Had the others been scored too, the mean could be from {_between(figures['reward_range'])}")
    lines += [
        f"  {cause['count']} x {cause['type']}, as in {cause['rollout']}: {one_line(cause['summary'], 600)}"
        for cause in figures["errors_by_cause"]
    ]
    return "\n".join(lines)


def describe_run(figures: Figures) -> str:
    passes = [
        (k, _number(chance), _number(figures["pass_all_k"][k]), figures["tasks_at_k"][k])
        for k, chance in figures["pass_at_k"].items()
    ]
    tokens = [(name, *figures[key].values()) for name, key in (("agent", "tokens"), ("judges", "judge_tokens"))]
    splits = [
        (value, part["tasks"], part["scored"], part["errors"], part["cancelled"], _estimate(part["reward"]))
        for value, part in figures.get("by", {}).get("values", {}).items()
    ]
    sections = {
        ("k", "pass@k", "pass^k", "tasks"): passes,
        ("reward", "mean"): [(name, _estimate(value)) for name, value in figures["rewards"].items()],
        ("metric", "mean"): [(name, _estimate(value)) for name, value in figures["metrics"].items()],
        ("stopped by", "rollouts"): list(figures["stop_conditions"].items()),
        ("sample began because", "samples"): list(figures.get("samples", {}).get("splits", {}).items()),
        ("tokens", "input", "cached", "output"): [row for row in tokens if any(row[1:])],
        ("seconds", "mean", "median", "p95", "max"): [
            (phase, *(f"{value:.2f}" for value in spread.values())) for phase, spread in figures["seconds"].items()
        ],
        (figures.get("by", {}).get("column"), "tasks", "scored", "errors", "cancelled", "mean reward"): splits,
    }
    interval = figures["reward_interval"]
    top = headline(figures) + (f"\n95% interval of the mean: {_between(interval)}" if interval else "")
    if samples := figures.get("samples"):
        top += f"\nTraining samples for each rollout: {samples['mean']:.2f} on average, and {samples['max']} at most"
    if figures["cost"]["usd"] is None and any(any(row[1:]) for row in tokens):
        top += "\nCost: unknown, because a model had no known price; `client.price` gives one"
    if figures["unfinished"]:
        top += (
            "\nIf the run was interrupted, the same `rollstream run` command, without --fresh, resumes it. "
            "In a fleet, use `rollstream submit CONFIG --resume DIR/RUN`."
        )
    return "\n\n".join([top, *(table([header, *rows]) for header, rows in sections.items() if rows)])


def describe_comparison(figures: Figures, folders: Sequence[Location], names: Sequence[str]) -> str:
    runs = [
        (place, folder, _estimate(run["reward"]), _counts(run))
        for place, folder, run in zip(("first", "second"), folders, figures["runs"], strict=True)
    ]
    difference, changed = figures["difference"], figures["changed"]
    better = tasks_improved(figures)
    lines = [
        table([("", "run", "mean reward", "rollouts"), *runs]),
        "",
        f"Second minus first, over {counted(figures['paired_tasks'], 'paired task')}: {_estimate(difference, '+')}",
        f"95% interval: {_between(difference['interval'], '+')}",
        verdict(figures, *names),
        *few_tasks(figures["paired_tasks"]),
    ]
    if figures["unpaired_tasks"]:
        lines.append(f"Left out, with no reward in one of the runs: {counted(figures['unpaired_tasks'], 'task')}")
    for name, lost in zip(names, figures["lost_to_errors"].values(), strict=True):
        if lost:
            tasks = some_names([it["task"] for it in lost])
            mean = _number(statistics.fmean(it["other"] for it in lost))
            lines.append(f"Lost to errors in {name}: {counted(len(lost), 'task')}, with a mean of {mean} in the other")
            lines.append(f"  {one_line(tasks, 600)}")
    if figures["edited_tasks"]:
        lines.append(f"Caution: {figures['edited_tasks']} paired tasks have the same id but different content")
    lines += [f"Setting {change}" for change in figures["settings_changed"]]
    lines += ["", f"{counted(better, 'task')} got better and {len(changed) - better} got worse."]
    if changed:
        largest = sorted(changed, key=largest_change_first)[:CHANGED_SHOWN]
        rows = [(task["task"], _number(task["first"]), _number(task["second"])) for task in largest]
        lines.append(table([("task", "first", "second"), *rows]))
    if len(changed) > CHANGED_SHOWN:
        lines.append(f"These are the {CHANGED_SHOWN} largest changes; --json lists all.")
    return "\n".join(lines)
