"""The page that searches a run's transcripts."""

import asyncio
import contextlib
import re
import signal
import sys
from asyncio.subprocess import PIPE
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from ...schemas.encoding import encode
from . import search_child
from .base_pages import Pages
from .catalog import Catalog
from .search_child import Found, Line, Note, Problem, Request

MATCHES_A_PAGE = 100
SEARCH_SECONDS = 30
SEARCHES_AT_ONCE = 2
WAIT_SECONDS = 5


@dataclass
class _Outcome:
    matches: list[Found] = field(default_factory=list)
    problem: str = ""
    """Why the search did not reach its end."""
    status: int = 200
    notes: list[str] = field(default_factory=list)


class SearchPages(Pages):
    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self._slots = asyncio.Semaphore(SEARCHES_AT_ONCE)

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/runs/{run}/search", self._search)]

    async def _search(self, request: web.Request) -> web.Response:
        [view], query = await self._find(request.match_info["run"]), request.query
        pattern, flagged, page = query.get("q", ""), query.get("flagged") or None, query.get("page", "1")
        is_regex, keeps_case, first, outcome = bool(query.get("regex")), bool(query.get("case")), 0, _Outcome()
        if not view.folder:
            home = view.status.home if view.status and view.status.home else "its sink's folder"
            outcome.problem = f"Search reads the run's folder. Start the dashboard where that is: {home}."
        elif not re.fullmatch(r"[1-9][0-9]{0,8}", page):
            outcome = _Outcome(problem="The page must be a number, from 1.", status=400)
        elif pattern:
            first, folder = (int(page) - 1) * MATCHES_A_PAGE, str(view.folder.path)
            asked = Request(
                folder, pattern, is_regex, not keeps_case, flagged, first, MATCHES_A_PAGE + 1, SEARCH_SECONDS
            )
            outcome = await self._in_turn(asked, request)
        has_more = len(outcome.matches) > MATCHES_A_PAGE
        return self._render(
            "search.html",
            [],
            status=outcome.status,
            live=False,
            notes=outcome.notes,
            run=view,
            form={"q": pattern, "regex": is_regex, "case": keeps_case, "flagged": flagged},
            matches=outcome.matches[:MATCHES_A_PAGE],
            problem=outcome.problem,
            first=first,
            previous=str(request.rel_url.update_query(page=int(page) - 1)) if first else None,
            following=str(request.rel_url.update_query(page=int(page) + 1)) if has_more else None,
        )

    async def _in_turn(self, asked: Request, request: web.Request) -> _Outcome:
        try:
            await asyncio.wait_for(self._slots.acquire(), WAIT_SECONDS)
        except TimeoutError:
            return _Outcome(problem="Other searches are under way. Try again in a moment.", status=503)
        try:
            return await _run_child(asked, request)
        finally:
            self._slots.release()


async def _run_child(asked: Request, request: web.Request) -> _Outcome:
    argv = sys.executable, "-P", "-m", search_child.__name__
    child = await asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE)
    talking = asyncio.ensure_future(child.communicate(encode(asked)))
    try:
        # A browser that has gone on to another page closes the connection, and its search must not keep a slot.
        while request.transport and not talking.done():
            await asyncio.wait([talking], timeout=0.2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        output, _ = await talking
    lines = [msgspec.json.decode(line, type=Line) for line in output.split(b"\n")[:-1]]
    outcome = _Outcome([line for line in lines if isinstance(line, Found)])
    outcome.notes = [line.message for line in lines if isinstance(line, Note)]
    if lines and isinstance(lines[-1], Problem):
        outcome.problem, outcome.status = lines[-1].message, 400
    elif child.returncode == -signal.SIGALRM:
        remedy = "Simplify the pattern, or use `rollstream search`, which has no time limit."
        outcome.problem = f"The search was stopped after {asked.seconds:g} s, so it may have missed matches. {remedy}"
    elif child.returncode:
        outcome.problem, outcome.status = "The search failed. The dashboard's own output says why.", 500
    return outcome
