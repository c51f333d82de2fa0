"""The pages that compare two runs, and that rank several."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.results.comparison import compare
from ...pipeline.results.leaderboard import Entry, leaderboard
from ..conclusions import largest_change_first
from ..formatting import natural_order
from .base_pages import Pages
from .catalog import NoSuchRun
from .rendering import link
from .run_view import RunView

CHANGES_SHOWN = 500
MAX_UNCHOSEN_ROLLOUTS = 100_000
"""With no runs chosen, all are ranked, unless that would mean reading more rollouts than this."""


class _Links:
    def __init__(self, views: Sequence[RunView]) -> None:
        self._groups = {view.name: {row.task: row.group for row in view.results.rows.values()} for view in views}

    def run(self, name: str) -> str:
        return link("runs", name)

    def task(self, name: str, task: str) -> str | None:
        return link("runs", name, "tasks", self._groups[name][task]) if task in self._groups[name] else None

    def rollout(self, name: str, rollout: str) -> str:
        return link("runs", name, "rollouts", rollout)


def _entry(view: RunView) -> Entry:
    results, causes = view.results, [cause.figures() for cause in view.overview()["causes"]]
    totals = view.cost(), results.tokens, results.seconds
    return Entry(view.name, view.spec, results.tally, results.task_hashes, *totals, causes)


def _with_rows(views: Sequence[RunView], tasks: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = [view.results.of_tasks(task["task"] for task in tasks) for view in views]
    return [task | {"rows": [found[task["task"]] for found in rows]} for task in tasks]


def _may_change(views: Sequence[RunView]) -> bool:
    return not views or any(view.is_reading or view.is_live or len(view.results.rows) < view.total for view in views)


class ComparisonPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/compare", self._comparison), web.get("/leaderboard", self._leaderboard)]

    async def _comparison(self, request: web.Request) -> web.Response:
        names = [request.query.get(side, "").strip() for side in ("first", "second")]
        views = await self._find(*names if all(names) else ())
        others = iter(sorted(self._catalog.runs.keys() - set(names), key=natural_order))
        values = {"runs": views, "chosen": [name or next(others, "") for name in names], "figures": None, "problem": ""}
        try:
            values |= self._compared(views) if views else {}
        except UsageError as problem:
            values["problem"] = f"{names[0]} and {names[1]} cannot be compared: {problem}."
        return self._render("comparison.html", views, live=_may_change(views), **values)

    def _compared(self, views: list[RunView]) -> dict[str, Any]:
        figures = compare(views[0].results, views[1].results)
        changed = sorted(figures["changed"], key=largest_change_first)
        lost = [sorted(its, key=lambda it: natural_order(it["task"])) for its in figures["lost_to_errors"].values()]
        return {
            "figures": figures,
            "links": _Links([]),
            "changed": _with_rows(views, changed[:CHANGES_SHOWN]),
            "lost_to_errors": [_with_rows(views, tasks[:CHANGES_SHOWN]) for tasks in lost],
        }

    async def _leaderboard(self, request: web.Request) -> web.Response:
        await self._catalog.refresh()
        names = self._chosen(request.query.getall("run", []), request.query.get("sweep"))
        views = await asyncio.gather(*map(self._catalog.find, names))
        board = await asyncio.to_thread(leaderboard, [_entry(view) for view in views]) if views else None
        values = {"board": board, "links": _Links(views), "chosen": names}
        return self._render("leaderboard.html", views, live=_may_change(views), **values)

    def _chosen(self, names: Sequence[str], sweep: str | None) -> list[str]:
        # A folder that was copied or moved aside does not have its run's name.
        current = [view for view in self._catalog.runs.values() if view.name.rpartition("/")[2] == view.spec.name]
        if sweep:
            of_sweep = [view.name for view in current if view.spec.sweep and view.spec.sweep.name == sweep]
            if not of_sweep:
                raise NoSuchRun(f"There is no sweep {sweep!r} here yet.")
            return list(dict.fromkeys([*of_sweep, *names]))
        if names or sum(view.total for view in current) > MAX_UNCHOSEN_ROLLOUTS:
            return list(dict.fromkeys(names))
        return [view.name for view in current]
