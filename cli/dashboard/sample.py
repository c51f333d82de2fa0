"""Chooses the few transcripts that a shared page holds."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...pipeline.results.findings import Finding
from .results import Results, Row

MAX_OF_A_RUN = 20


class Choice(NamedTuple):
    run: str
    row: Row
    reason: str


def choose(runs: Mapping[str, Results], scans: Mapping[str, dict[str, dict[str, Finding]]]) -> Iterator[Choice]:
    """Yield rollouts, the most telling first. The runs take turns, and so do the kinds of rollout within a run."""
    spreads = _spreads(runs)
    each = [itertools.islice(_of_run(name, it, scans[name], spreads), MAX_OF_A_RUN) for name, it in runs.items()]
    return _in_turn(each)


def _in_turn(sources: Sequence[Iterator[Choice]]) -> Iterator[Choice]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*sources)))


def _spreads(runs: Mapping[str, Results]) -> dict[str, float]:
    """Return, for each task, how far apart its best and worst rewards are over all runs."""
    ends: dict[str, tuple[float, float]] = {}
    for row in (row for results in runs.values() for row in results.rows.values()):
        if row.reward is not None:
            low, high = ends.get(row.task, (row.reward, row.reward))
            ends[row.task] = min(low, row.reward), max(high, row.reward)
    return {task: high - low for task, (low, high) in ends.items()}


def _of_run(
    name: str, results: Results, scans: dict[str, dict[str, Finding]], spreads: dict[str, float]
) -> Iterator[Choice]:
    # Among equals, a task with different outcomes comes first, since its transcripts can be read against each other.
    rows = sorted(results.by_task, key=lambda row: -spreads.get(row.task, 0))
    scored = sorted((row for row in rows if row.reward is not None), key=lambda row: row.reward or 0)
    best = sorted(scored, key=lambda row: -(row.reward or 0))
    # `report` names the first rollout of each cause, in the order in which they were stored.
    first_of_cause: dict[object, Row] = {}
    for row in results.rows.values():
        if row.failure:
            first_of_cause.setdefault(row.failure, row)
    flagged = (
        Choice(name, row, f"flagged by the scan {scan} (model-labelled)")
        for row in rows
        for scan, findings in scans.items()
        if (finding := findings.get(row.id)) and finding.flagged and finding.revision == row.revision
    )
    top = "among the highest rewards" if best and best[0].reward != best[-1].reward else "the reward that all have"
    kinds = [
        (Choice(name, row, "the first error of its cause") for row in first_of_cause.values()),
        flagged,
        (Choice(name, row, "among the lowest rewards") for row in scored if row.reward != best[0].reward),
        (Choice(name, row, top) for row in best if row.reward == best[0].reward),
    ]
    seen: set[str] = set()
    for choice in _in_turn(kinds):
        if choice.row.id not in seen:
            seen.add(choice.row.id)
            yield choice
