"""The pages of a rollout and of a task."""

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.redis import live
from .base_pages import Pages
from .live_trace import live_traces
from .rendering import render

SIDE_BY_SIDE = 16
UNDER_WAY = {"queued": "queued", "running": "running", "completed": "scoring"}


class RolloutPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/runs/{run}/tasks/{group}", self._task),
            web.get("/runs/{run}/rollouts/{rollout}", self._rollout),
            web.get("/runs/{run}/rollouts/{rollout}/json", self._json),
        ]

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
