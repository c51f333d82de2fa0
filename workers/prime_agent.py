"""Guards and metrics over the whole history of Prime Agent's metadata.

A guard gives 1.0 where the history shows the thing and 0.0 where it shows otherwise. Where the agent reported nothing
on the matter it raises MissingAcpMeta, so that a lost report never reads as a failing agent.
"""

from collections import defaultdict
from typing import Any

from ..configs.presets import PRIME_AGENT_NAMESPACE as NAMESPACE
from ..schemas.trace import MissingAcpMeta, Trace

TERMINAL = ("done", "error", "cancelled")

Report = dict[str, Any]
AnyTrace = Trace[Any]


def _reports(trace: AnyTrace, field: str) -> list[Report]:
    """What the events say under a field, oldest first."""
    values = [event.get(field) for event in trace.meta(NAMESPACE) if isinstance(event, dict)]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, dict)]


def _evidence(trace: AnyTrace, field: str) -> list[Report]:
    if reports := _reports(trace, field):
        return reports
    raise MissingAcpMeta(f"Prime Agent's metadata has no {field!r} report")


def _by_child(reports: list[Report]) -> list[list[Report]]:
    # An event describes one child, and events repeat.
    children = defaultdict(list)
    for report in reports:
        children[report.get("id")].append(report)
    return list(children.values())


def _tokens(child: list[Report]) -> int:
    return max(report.get("tokenCount") or 0 for report in child)


def _ran_to_its_end(child: list[Report]) -> bool:
    statuses = [report.get("status") for report in child]
    return "running" in statuses and statuses[-1] in TERMINAL and _tokens(child) > 0


def spawned_and_finished(trace: AnyTrace) -> float:
    """A child was seen running and then terminal, it used tokens, and in the end none was outstanding."""
    children = _by_child(_evidence(trace, "subagents"))
    if not any(map(_ran_to_its_end, children)) or any(child[-1].get("status") not in TERMINAL for child in children):
        return 0.0
    return float(_evidence(trace, "quiescence")[-1].get("outstandingSubagents") == 0)


def child_failed(trace: AnyTrace) -> float:
    """A child ended in an error or was cancelled."""
    children = _by_child(_evidence(trace, "subagents"))
    return float(any(report.get("status") in ("error", "cancelled") for child in children for report in child))


def autonomous_continued(trace: AnyTrace) -> float:
    """Autonomous mode was on, and prompted itself at least once."""
    reports = _evidence(trace, "autonomous")
    return float(any(report.get("enabled") and (report.get("continuationsUsed") or 0) > 0 for report in reports))


def gate_attempted(trace: AnyTrace) -> float:
    """The agent counts an attempt at a gate. It forgets them once the gate passes, and reports only as a turn ends."""
    return float(any((report.get("gateAttempt") or 0) > 0 for report in _evidence(trace, "autonomous")))


def gate_failed(trace: AnyTrace) -> float:
    """A gate failed at least once."""
    return float(any(report.get("gateFailure") for report in _evidence(trace, "autonomous")))


def goal_progressed(trace: AnyTrace) -> float:
    """A goal was completed, or had tokens spent on it and did not end in an error."""
    goals = defaultdict(list)
    for report in _evidence(trace, "goal"):
        goals[report.get("objective")].append(report)
    return float(any(map(_progressed, goals.values())))


def _progressed(goal: list[Report]) -> bool:
    worked = any(report.get("status") == "complete" or (report.get("tokensUsed") or 0) > 0 for report in goal)
    return worked and goal[-1].get("status") != "error"


def refinement_applied(trace: AnyTrace) -> float:
    """A refinement completed and changed something."""
    reports = _evidence(trace, "refinement")
    return float(any(report.get("status") == "complete" and report.get("changes") for report in reports))


def goal_or_refinement(trace: AnyTrace) -> float:
    """Either of the two above. It raises only if there is a report on neither."""
    guards = {"goal": goal_progressed, "refinement": refinement_applied}
    verdicts = [guard(trace) for field, guard in guards.items() if _reports(trace, field)]
    if not verdicts:
        raise MissingAcpMeta("Prime Agent's metadata has neither a 'goal' nor a 'refinement' report")
    return max(verdicts)


def subagent_tokens(trace: AnyTrace) -> float:
    return float(sum(map(_tokens, _by_child(_reports(trace, "subagents")))))


def compactions(trace: AnyTrace) -> float:
    return float(len(_reports(trace, "compaction")))
