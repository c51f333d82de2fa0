"""Finds a sweep's runs in Redis, and adds up their counts. `lua/sweeps.lua` has what they share."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..spend import Spend
from .status import RunStatus, find_run, get_run
from .store import Store

log = logging.getLogger(__name__)


async def find_sweep(store: Store, name: str) -> list[RunStatus]:
    """Return the sweep's runs, or none if Redis has no sweep of that name."""
    names = sorted(run.decode() for run in await store.transition("list_sweep", sweep=name))
    return [status for run in names if (status := await find_run(store, run))]


async def get_runs(store: Store, name: str) -> list[RunStatus]:
    """Return the run of that name, or the runs of the sweep. NAME-* always stands for the sweep."""
    runs = await find_sweep(store, name.removesuffix("-*"))
    if runs and await find_run(store, name):
        log.warning("This is the run %s. For the sweep of that name, write '%s-*'", name, name)
        runs = []
    return runs or [await get_run(store, name)]


async def set_spending(store: Store, name: str, spent: Mapping[str, float]) -> None:
    await store.transition("set_sweep_spending", sweep=name, spent=spent)


def sweep_counts(name: str, runs: Sequence[RunStatus]) -> dict[str, Any]:
    """Return the keys of `RunStatus.counts` for all the runs together, and each run's own under `runs`."""
    each = [run.counts() for run in runs]
    spend = sum((run.spend for run in runs), Spend())
    projections = [run.spend.usd if run.done else run.cost()["projected_usd"] for run in runs]
    known = [usd for usd in projections if usd is not None]
    has_stopped = all(run.is_over for run in runs)
    return {
        "sweep": name,
        **{
            key: sum(counts[key] for counts in each)
            for key in ("total", "queued", "running", "scored", "errors", "cancelled")
        },
        "done": all(run.done for run in runs),
        "open": False,
        "backlog": {stage: sum(counts["backlog"][stage] for counts in each) for stage in each[0]["backlog"]},
        "cost": {
            "usd": round(spend.usd, 10) if spend.is_known else None,
            "projected_usd": round(sum(known), 10) if spend.is_known and known == projections else None,
        },
        "paused": any(run.paused for run in runs),
        "held_because": "\n".join(by_reason({run.name: run.hold for run in runs})) or None,
        "stopped_because": "\n".join(by_reason({run.name: run.stopped_because for run in runs if has_stopped})) or None,
        "runs": each,
    }


def by_reason(reasons: Mapping[str, str]) -> list[str]:
    """Return each different reason once, after the names of the runs that have it, unless all of them do."""
    runs: dict[str, list[str]] = {}
    for run, reason in reasons.items():
        runs.setdefault(reason, []).append(run)
    return [reason if len(runs) == 1 else f"{', '.join(names)}: {reason}" for reason, names in runs.items() if reason]
