"""The list of runs, and the page of one run."""

import asyncio
import contextlib
import shlex
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.redis import live
from ...pipeline.redis.status import list_feeds
from ...pipeline.redis.store import RedisAway
from ...pipeline.results.findings import Finding, unanswered_note
from ...schemas.trace import Status
from ..formatting import counted, natural_order
from ..terminal import one_line
from . import charts
from .base_pages import Pages, coverage_notes, outage_note
from .run_view import RunView
from .table import Table

MENU_CHARACTERS = 90
RESUME = "run the same `rollstream run` command, without --fresh, to resume it"


def _holds(views: list[RunView]) -> list[str]:
    held = (
        (view.name, view.status.stopped_because or view.status.hold) for view in views if view.status and view.store
    )
    return [f"{name}: {reason}" for name, reason in held if reason]


def _how_to_go_on(view: RunView, summary: dict[str, Any]) -> list[str]:
    """Return what the user can do about a run that has work left, and that nothing is working on."""
    state, counts = view.state(summary), view.counts(summary)
    if state == "unknown":
        return [outage_note(view)]
    if state == "no workers":
        return [f"No worker serves this run. If it was interrupted, {RESUME}. A fleet needs its workers:"]
    if state == "cancelled":
        retry = f", or in a fleet use `rollstream retry {view.spec.name}`" if view.status else ""
        cancelled = counted(counts["cancelled"], "rollout was", "rollouts were")
        return [f"{cancelled} cancelled. To run what has no score, add --retry-errors to `rollstream run`{retry}."]
    if state == "unfinished" and view.folder and not view.problem:
        lacking = counted(view.total - sum(counts.values()), "rollout has", "rollouts have")
        submit = shlex.join(["rollstream", "submit", "CONFIG", "--resume", str(view.folder.path)])
        return [
            f"{lacking} no result, and no Redis that this dashboard reads has the run. If it was interrupted or has "
            f"stopped, {RESUME}. In a fleet, use `{submit}`."
        ]
    return []


class _Scan(NamedTuple):
    flagged: dict[str, Finding]
    answered: int
    failed: int
    unread: int


def _scan_of(view: RunView, findings: Iterable[Finding]) -> _Scan:
    """Sum up a scan. A finding about a result that a retry has replaced does not count."""
    rows = view.results.rows
    current = [it for it in findings if it.rollout in rows and rows[it.rollout].revision == it.revision]
    failed, unread = sum(it.flagged is None for it in current), len(rows) - len(current)
    return _Scan({it.rollout: it for it in current if it.flagged}, len(current) - failed, failed, unread)


def _menus(table: Table, overview: dict[str, Any], scans: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the labels of each filter's choices. A value in the URL is always a choice, so that the form shows it."""
    causes = [entry.cause for entry in overview["causes"]]
    menus = {
        "status": {status: status for status in get_args(Status)},
        "cause": {it.id: f"{it.type}: {one_line(it.summary, MENU_CHARACTERS)}" for it in causes},
        "stop": {stop: stop for stop in overview["stops"]},
        "flagged": {scan: f"Flagged by {scan} (model-labelled)" for scan in scans},
    }
    for name in menus.keys() & table.filters.keys():
        menus[name].setdefault(table.filters[name], table.filters[name])
    return {name: choices for name, choices in menus.items() if choices or name != "flagged"}


class RunPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._runs),
            web.get("/runs", self._runs),
            web.get("/runs/{run}", self._run),
        ]

    async def _runs(self, _: web.Request) -> web.Response:
        await self._catalog.refresh()
        # Live runs are in the order of their names, so that their rows do not trade places with each new result.
        views = sorted(
            self._catalog.runs.values(),
            key=lambda view: (not view.is_live, 0 if view.is_live else -view.changed_at, natural_order(view.name)),
        )
        stored = {view: view.stored_summary() for view in views}
        await asyncio.gather(*(view.catch_up() for view in views if not stored[view]))
        runs = [(view, stored[view] or view.results.tally.summary()) for view in views]
        notes = [
            *self._catalog.problems,
            *_holds([view for view in views if view.is_live]),
            *(note for view in views if not stored[view] for note in coverage_notes(view)),
        ]
        sweeps = Counter(view.spec.sweep.name for view in views if view.spec.sweep)
        return self._render("runs.html", [], runs=runs, sweeps=sweeps, notes=list(dict.fromkeys(notes)))

    async def _run(self, request: web.Request) -> web.Response:
        [view] = await self._find(request.match_info["run"])
        store, feeds, running, findings, problems = view.store, [], [], {}, []
        # The next update of the page reports an outage that begins here.
        with contextlib.suppress(RedisAway):
            if store:
                feeds, running = await list_feeds(store, view.spec.name), await live.list_running(store, view.spec.name)
        try:
            findings = await view.findings()
        except (UsageError, OSError) as problem:
            problems.append(str(problem))
        overview, scans = view.overview(), {name: _scan_of(view, found.values()) for name, found in findings.items()}
        table = Table(view.results, request.query, overview["causes"], {name: it.flagged for name, it in scans.items()})
        if (scan := scans.get(name := table.filters.get("flagged", ""))) and (scan.failed or scan.unread):
            table.problems.append(unanswered_note(name, scan.failed, scan.unread))
        notes = [*_how_to_go_on(view, overview["figures"]), *self._notes(view), *problems]
        return self._render(
            "run.html",
            [],
            notes=list(dict.fromkeys(notes)),
            run=view,
            table=table,
            menus=_menus(table, overview, scans),
            scans=scans,
            cost=view.cost(),
            throughput=charts.throughput_bars(overview["endings"], time.time() if view.is_live and store else 0),
            feeds=feeds,
            running=running,
            **overview,
        )
