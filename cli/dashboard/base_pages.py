"""What the request handlers share: finding runs, and the notes at the top of a page."""

import asyncio
from typing import Any

from aiohttp import web

from ..formatting import counted
from .catalog import Catalog
from .rendering import render
from .run_view import RunView


def coverage_notes(view: RunView) -> list[str]:
    """Return notes that explain why the run's figures do not cover all of its results, if they do not."""
    if view.is_reading:
        return [f"Still reading {view.name}; this covers its first {counted(len(view.results.rows), 'result')}."]
    if view.status and view.unseen and view.status.home:
        unseen = counted(view.unseen, "result is", "results are")
        return [f"{view.name}: {unseen} not in these figures, and only in {view.status.home}."]
    return [view.problem] if view.problem else []


def outage_note(view: RunView) -> str:
    shown = "the results in the run's folder" if view.folder else "what Redis last said"
    return f"{view.outage}. Until it answers, this page shows only {shown}."


class Pages:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def _find(self, *names: str) -> list[RunView]:
        await self._catalog.refresh()
        return await asyncio.gather(*map(self._catalog.find, names))

    def _render(self, template: str, views: list[RunView], **values: Any) -> web.Response:
        notes = list(dict.fromkeys(note for view in views for note in self._notes(view)))
        return render(template, **{"live": True, "notes": notes, "catalog": self._catalog} | values)

    def _notes(self, view: RunView) -> list[str]:
        if view.outage and view.is_live:
            return [outage_note(view), *coverage_notes(view)]
        return coverage_notes(view) + (view.status.notes(view.workers) if view.status else [])
