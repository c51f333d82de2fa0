"""Rewards and metrics that are computed from the whole history of Prime Agent's metadata.

The rewards are called guards. A guard returns 1.0 if the metadata shows a certain behaviour, and 0.0 if the metadata
shows that it did not happen. If the agent sent no report on that behaviour, the guard raises MissingAcpMeta, so that a
lost report is never scored as a failure of the agent.
"""

from collections import defaultdict
from typing import Any

from ..configs.presets import PRIME_AGENT_NAMESPACE as NAMESPACE
from ..schemas.trace import MissingAcpMeta, Trace

TERMINAL = ("done", "error", "cancelled")

Report = dict[str, Any]
AnyTrace = Trace[Any]


def _reports(trace: AnyTrace, field: str) -> list[Report]:
    """Return the reports under `field` in all the metadata events, oldest first."""
    values = [event.get(field) for event in trace.meta(NAMESPACE) if isinstance(event, dict)]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if isinstance(item, dict)]


def _required_reports(trace: AnyTrace, field: str) -> list[Report]:
    """Like `_reports`, but raise MissingAcpMeta if there are none."""
    if reports := _reports(trace, field):
        return reports
    raise MissingAcpMeta(f"Prime Agent's metadata has no {field!r} report")


def _by_child(reports: list[Report]) -> list[list[Report]]:
    # Each report describes one subagent ("child"), and a child is reported many times.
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
    """Return 1.0 if a subagent ran, used tokens and ended, and no subagent was outstanding at the end."""
    children = _by_child(_required_reports(trace, "subagents"))
    if not any(map(_ran_to_its_end, children)) or any(child[-1].get("status") not in TERMINAL for child in children):
        return 0.0
    return float(_required_reports(trace, "quiescence")[-1].get("outstandingSubagents") == 0)


def child_failed(trace: AnyTrace) -> float:
    """Return 1.0 if a subagent ended in an error or was cancelled."""
    children = _by_child(_required_reports(trace, "subagents"))
    return float(any(report.get("status") in ("error", "cancelled") for child in children for report in child))


def autonomous_continued(trace: AnyTrace) -> float:
    """Return 1.0 if autonomous mode was on and the agent prompted itself at least once."""
    reports = _required_reports(trace, "autonomous")
    return float(any(report.get("enabled") and (report.get("continuationsUsed") or 0) > 0 for report in reports))


def gate_attempted(trace: AnyTrace) -> float:
    """Return 1.0 if the agent reported an attempt at a gate, a command that must pass before its turn ends.

    The agent resets its count of attempts when the gate passes, and reports only at the end of a turn. So a turn whose
    gates passed in the end gives 0.0.
    """
    return float(any((report.get("gateAttempt") or 0) > 0 for report in _required_reports(trace, "autonomous")))


def gate_failed(trace: AnyTrace) -> float:
    """Return 1.0 if the agent reported a failed gate at least once."""
    return float(any(report.get("gateFailure") for report in _required_reports(trace, "autonomous")))


def goal_progressed(trace: AnyTrace) -> float:
    """Return 1.0 if a goal was completed or had tokens spent on it, and did not end in an error."""
    goals = defaultdict(list)
    for report in _required_reports(trace, "goal"):
        goals[report.get("objective")].append(report)
    return float(any(map(_progressed, goals.values())))


def _progressed(goal: list[Report]) -> bool:
    worked = any(report.get("status") == "complete" or (report.get("tokensUsed") or 0) > 0 for report in goal)
    return worked and goal[-1].get("status") != "error"


def refinement_applied(trace: AnyTrace) -> float:
    """Return 1.0 if a refinement completed and changed something."""
    reports = _required_reports(trace, "refinement")
    return float(any(report.get("status") == "complete" and report.get("changes") for report in reports))


def goal_or_refinement(trace: AnyTrace) -> float:
    """Return 1.0 if `goal_progressed` or `refinement_applied` does. Raises only if both reports are missing."""
    guards = {"goal": goal_progressed, "refinement": refinement_applied}
    verdicts = [guard(trace) for field, guard in guards.items() if _reports(trace, field)]
    if not verdicts:
        raise MissingAcpMeta("Prime Agent's metadata has neither a 'goal' nor a 'refinement' report")
    return max(verdicts)


def subagent_tokens(trace: AnyTrace) -> float:
    """Return the total number of tokens that the subagents used."""
    return float(sum(map(_tokens, _by_child(_reports(trace, "subagents")))))


def compactions(trace: AnyTrace) -> float:
    """Return the number of compactions that the agent reported."""
    return float(len(_reports(trace, "compaction")))
