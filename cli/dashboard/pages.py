"""The request handlers, which gather the data for each page."""

import asyncio
from typing import Any

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.redis import live
from ...pipeline.redis.status import list_feeds
from ...pipeline.results.report import compare
from .catalog import Catalog
from .live_trace import live_traces
from .rendering import render
from .run_view import RunView
from .table import Table

SIDE_BY_SIDE = 16
CHANGES_SHOWN = 500
UNDER_WAY = {"queued": "queued", "running": "running", "completed": "scoring"}


def _coverage_notes(view: RunView) -> list[str]:
    """Return notes that explain why the run's figures do not cover all of its results, if they do not."""
    if view.is_reading:
        return [f"Still reading {view.name}; this covers its first {len(view.results.rows):,} results."]
    if view.status and view.unseen and view.status.home:
        return [f"{view.name}: {view.unseen:,} results are not in these figures. They are only in {view.status.home}."]
    return [view.problem] if view.problem else []


def _holds(views: list[RunView]) -> list[str]:
    held = (
        (view.name, view.status.stopped_because or view.status.hold) for view in views if view.status and view.is_live
    )
    return [f"{name}: {reason}" for name, reason in held if reason]


class Pages:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._runs),
            web.get("/compare", self._comparison),
            web.get("/runs/{run}", self._run),
            web.get("/runs/{run}/tasks/{group}", self._task),
            web.get("/runs/{run}/rollouts/{rollout}", self._rollout),
            web.get("/runs/{run}/rollouts/{rollout}/json", self._json),
        ]

    async def _find(self, *names: str) -> list[RunView]:
        await self._catalog.refresh()
        return await asyncio.gather(*map(self._catalog.find, names))

    def _render(self, template: str, views: list[RunView], **values: Any) -> web.Response:
        notes = [note for view in views for note in self._notes(view)]
        return render(template, **{"live": True, "notes": notes, "catalog": self._catalog} | values)

    def _notes(self, view: RunView) -> list[str]:
        return _coverage_notes(view) + (view.status.notes(self._catalog.workers) if view.status else [])

    async def _runs(self, _: web.Request) -> web.Response:
        await self._catalog.refresh()
        views = sorted(self._catalog.runs.values(), key=lambda view: (not view.is_live, -view.changed_at, view.name))
        stored = {view: view.stored_summary() for view in views}
        await asyncio.gather(*(view.catch_up() for view in views if not stored[view]))
        runs = [(view, stored[view] or view.results.tally.summary()) for view in views]
        notes = [
            *self._catalog.problems,
            *_holds(views),
            *(note for view in views if not stored[view] for note in _coverage_notes(view)),
        ]
        return self._render("runs.html", [], runs=runs, notes=notes)

    async def _run(self, request: web.Request) -> web.Response:
        [view] = await self._find(request.match_info["run"])
        store, name = view.store, view.spec.name
        feeds, running = (await list_feeds(store, name), await live.list_running(store, name)) if store else ([], [])
        return self._render(
            "run.html",
            [view],
            run=view,
            table=Table(view.results.rows.values(), request.query),
            cost=view.cost(),
            feeds=feeds,
            running=running,
            workers=[worker for worker in self._catalog.workers if view.is_live and worker.only in (None, name)],
            **view.overview(),
        )

    async def _task(self, request: web.Request) -> web.Response:
        group, views = request.match_info["group"], [request.match_info["run"], *request.query.getall("against", [])]
        views = await self._find(*views[:2])
        if not (members := list(views[0].results.groups.get(group, {}).values())):
            raise UsageError(f"{views[0].name} has no result for the task {group!r}.")
        columns, more, task = [], 0, members[0].task
        for view in views:
            rows = view.results.of_tasks([task])[task] if len(views) > 1 else members
            rows.sort(key=lambda row: (len(row.id), row.id))
            columns += [(view, row, (await view.seats(row))[0]) for row in rows[:SIDE_BY_SIDE]]
            more += len(rows[SIDE_BY_SIDE:])
        return self._render("task.html", views, runs=views, columns=columns, more=more, live=views[0].is_live)

    async def _rollout(self, request: web.Request) -> web.Response:
        [view], rollout = await self._find(request.match_info["run"]), request.match_info["rollout"]
        state, task = await live.inspect_rollout(view.store, view.spec.name, rollout) if view.store else ("", b"")
        if (row := view.results.rows.get(rollout)) and state not in UNDER_WAY:
            seats, status = await view.seats(row), row.status
        elif state and (state in UNDER_WAY or (view.is_live and view.folder)):
            seats = live_traces(view.spec, rollout, task, await view.events(rollout))
            status = UNDER_WAY.get(state, "being written")
        else:
            notes = " ".join(self._notes(view))
            return render("problem.html", 404, problem=f"{view.name} has no result {rollout!r}. {notes}", live=True)
        siblings = view.results.groups.get(rollout.rpartition("-")[0], {}).values()
        finished = bool(row) and state not in UNDER_WAY
        values = {"seats": seats, "state": status, "finished": finished, "siblings": siblings}
        return self._render("rollout.html", [], run=view, live=status != "scored", **values)

    async def _json(self, request: web.Request) -> web.Response:
        [view], rollout = await self._find(request.match_info["run"]), request.match_info["rollout"]
        if not (row := view.results.rows.get(rollout)):
            raise UsageError(f"{view.name} has no result {rollout!r}.")
        return web.Response(body=await view.lines(row), content_type="text/plain", charset="utf-8")

    async def _comparison(self, request: web.Request) -> web.Response:
        views = await self._find(request.query.get("first", ""), request.query.get("second", ""))
        figures = compare(views[0].results, views[1].results)
        changed = sorted(figures["changed"], key=lambda task: -abs(task["second"] - task["first"]))[:CHANGES_SHOWN]
        rows = [view.results.of_tasks(task["task"] for task in changed) for view in views]
        shown = [task | {"rows": [found[task["task"]] for found in rows]} for task in changed]
        live = any(view.is_live or view.is_reading for view in views)
        values = {
            "figures": figures,
            "changed": shown,
            "better": sum(it["second"] > it["first"] for it in figures["changed"]),
        }
        return self._render("comparison.html", views, runs=views, live=live, **values)
