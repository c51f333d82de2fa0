"""The list of runs, and the page of one run."""

import asyncio

from aiohttp import web

from ...pipeline.redis import live
from ...pipeline.redis.status import list_feeds
from .base_pages import Pages, coverage_notes
from .run_view import RunView
from .table import Table


def _holds(views: list[RunView]) -> list[str]:
    held = (
        (view.name, view.status.stopped_because or view.status.hold) for view in views if view.status and view.is_live
    )
    return [f"{name}: {reason}" for name, reason in held if reason]


class RunPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._runs),
            web.get("/runs/{run}", self._run),
        ]

    async def _runs(self, _: web.Request) -> web.Response:
        await self._catalog.refresh()
        views = sorted(self._catalog.runs.values(), key=lambda view: (not view.is_live, -view.changed_at, view.name))
        stored = {view: view.stored_summary() for view in views}
        await asyncio.gather(*(view.catch_up() for view in views if not stored[view]))
        runs = [(view, stored[view] or view.results.tally.summary()) for view in views]
        notes = [
            *self._catalog.problems,
            *_holds(views),
            *(note for view in views if not stored[view] for note in coverage_notes(view)),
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
