"""The pages of a rollout and of a task."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from ...configs.errors import UsageError
from ...pipeline.redis import live
from .. import trace_view
from ..formatting import natural_order
from ..terminal import printable
from .base_pages import Pages
from .difference import Difference
from .linked_match import forms_of
from .live_trace import live_traces
from .rendering import render
from .results import Row
from .run_view import RunView

MAX_LISTED = 2000
SIDES = ("first", "second")
UNDER_WAY = {"queued": "queued", "running": "running", "completed": "scoring"}


class Choice(NamedTuple):
    """A rollout that the task's page can show."""

    key: str
    """What the URL calls it: its id, after the run's name and a slash if it is of the other run."""
    run: RunView
    row: Row


def _default_pair(choices: list[Choice]) -> tuple[Choice, Choice]:
    """Return the two rollouts whose rewards are furthest apart, one of each run if there are two runs."""

    def rank(choice: Choice) -> float:
        return -1e300 if choice.row.reward is None else choice.row.reward

    own = [it for it in choices if it.run is choices[0].run]
    scored = [it for it in own if it.row.reward is not None]
    if others := choices[len(own) :]:
        pairs = [(max(own, key=rank), min(others, key=rank)), (min(own, key=rank), max(others, key=rank))]
        return max(pairs, key=lambda pair: abs(rank(pair[0]) - rank(pair[1])))
    best = max(own, key=rank)
    # A wrong answer says more than a crash does, so a rollout without a score is chosen only if the scores are equal.
    rest = [it for it in scored if rank(it) < rank(best)] or [it for it in own if it is not best]
    return best, min(rest, key=rank, default=best)


def _chosen_pair(request: web.Request, choices: list[Choice]) -> list[Choice]:
    by_key, pair = {choice.key: choice for choice in choices}, []
    for side, default in zip(SIDES, _default_pair(choices), strict=True):
        if (key := request.query.get(side, "").strip() or default.key) not in by_key:
            raise UsageError(
                f"This task has no result {key!r}; open its page without {side}= to see those that it has."
            )
        pair.append(by_key[key])
    return pair


class RolloutPages(Pages):
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/runs/{run}/tasks/{group}", self._task),
            web.get("/runs/{run}/rollouts/{rollout}", self._rollout),
            web.get("/runs/{run}/rollouts/{rollout}/json", self._json),
        ]

    async def _task(self, request: web.Request) -> web.Response:
        group, views = request.match_info["group"], [request.match_info["run"], *request.query.getall("against", [])]
        views = await self._find(*list(dict.fromkeys(views))[:2])
        if not (members := list(views[0].results.groups.get(group, {}).values())):
            raise UsageError(f"{views[0].name} has no result for the task {group!r}.")
        choices, task = list[Choice](), members[0].task
        for view in views:
            rows = view.results.of_tasks([task])[task] if len(views) > 1 else members
            rows.sort(key=lambda row: natural_order(row.id))
            choices += [Choice(row.id if view is views[0] else f"{view.name}/{row.id}", view, row) for row in rows]
        pair = _chosen_pair(request, choices)
        traces = [(await choice.run.seats(choice.row))[0] for choice in pair]
        page = int(text) if (text := request.query.get("page", "")[:9]).isdecimal() else 1
        difference = await asyncio.to_thread(Difference, traces[0], traces[1], page) if len(choices) > 1 else None
        by_run = [[it for it in choices if it.run is view] for view in views]
        listed = [it for run in by_run for place, it in enumerate(run) if place < MAX_LISTED or it in pair]
        query = {"against": views[1].name} if len(views) > 1 else {}
        values = {"runs": views, "choices": listed, "more": len(choices) - len(listed), "pair": pair, "traces": traces}
        values |= {
            "difference": difference,
            "query": query | {side: it.key for side, it in zip(SIDES, pair, strict=True)},
        }
        return self._render("task.html", views, live=any(view.is_live for view in views), **values)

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
        forms, notes = forms_of(request.query), []
        values["kept_texts"] = [before + match for before, match in forms]
        values["match"] = [list(map(printable, form)) for form in forms]
        try:
            values["findings"] = trace_view.findings_of(seats[0], await view.findings()) if finished else {}
        except (UsageError, OSError) as problem:
            values["findings"], notes = {}, [f"Findings are left out: {problem}"]
        return self._render("rollout.html", [], run=view, live=status != "scored", notes=notes, **values)

    async def _json(self, request: web.Request) -> web.Response:
        [view], rollout = await self._find(request.match_info["run"]), request.match_info["rollout"]
        if not (row := view.results.rows.get(rollout)):
            raise UsageError(f"{view.name} has no result {rollout!r}.")
        return web.Response(body=await view.lines(row), content_type="text/plain", charset="utf-8")
