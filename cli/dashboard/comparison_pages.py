"""The pages that compare runs."""

from aiohttp import web

from ...pipeline.results.report import compare
from .base_pages import Pages

CHANGES_SHOWN = 500


class ComparisonPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/compare", self._comparison),
        ]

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
