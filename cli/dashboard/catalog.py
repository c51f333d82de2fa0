"""Finds the runs to show: the run folders under the dashboard's folder, and the runs in Redis."""

import asyncio
import contextlib
from collections.abc import Iterator

from ...configs.errors import UsageError, suggest
from ...pipeline.files.base import Files
from ...pipeline.redis.specs import fetch_spec
from ...pipeline.redis.status import RunStatus, WorkerInfo, find_run, list_runs, list_workers
from ...pipeline.redis.store import Store
from ...pipeline.results.folder import RunFolder
from ...schemas.job import RunSpec
from ...workers.local.private_link import private_url
from .folders import Folders, FoundFolder
from .run_view import RunView


class Catalog:
    def __init__(self, root: Files, store: Store | None) -> None:
        self.root, self.store = root, store
        self.runs: dict[str, RunView] = {}
        self.workers: list[WorkerInfo] = []
        self.problems: list[str] = []
        self._private_stores: dict[str, Store] = {}
        self._folders, self._finding = Folders(root), asyncio.Lock()

    async def aclose(self) -> None:
        for store in filter(None, [self.store, *self._private_stores.values()]):
            await store.close()

    async def find(self, name: str) -> RunView:
        if name not in self.runs:
            similar = f"; {suggest(name, self.runs)}" * bool(self.runs)
            fleet = "" if self.store else " (to watch a fleet, start the dashboard with --redis URL)"
            raise UsageError(f"There is no run {name!r} here{fleet}{similar}")
        await self.runs[name].catch_up()
        return self.runs[name]

    async def refresh(self) -> None:
        problems: list[str] = []
        folders = await self._find_folders(problems)
        live, workers = await self._ask_redis([it.folder for it in folders], problems)
        runs = {it.name: self._view(it.name, it.spec, it) for it in folders}
        for store, status in live:
            views = [view for view in runs.values() if view.spec.uid == status.uid]
            with _collect_errors(problems):
                if not views and (spec := await fetch_spec(store, status.name, status.uid)):
                    name = f"{status.name}@redis" if status.name in runs else status.name
                    runs[name] = self._view(name, spec, None)
        by_uid = {status.uid: (store, status) for store, status in live}
        for view in runs.values():
            view.store, view.status = by_uid.get(view.spec.uid, (None, None))
        self.runs, self.workers, self.problems = runs, workers, list(dict.fromkeys(problems))

    def _view(self, name: str, spec: RunSpec, found: FoundFolder | None) -> RunView:
        view = self.runs.get(name)
        if not view or view.spec.uid != spec.uid or bool(view.folder) != bool(found):
            return RunView(name, spec, found)
        view.spec = view.results.spec = spec
        view.found = found
        return view

    async def _find_folders(self, problems: list[str]) -> list[FoundFolder]:
        found = []
        with _collect_errors(problems):
            async with self._finding:
                found = await asyncio.to_thread(self._folders.find)
        problems += [str(it) for it in found if isinstance(it, Exception)]
        return [it for it in found if isinstance(it, FoundFolder)]

    async def _ask_redis(
        self, folders: list[RunFolder], problems: list[str]
    ) -> tuple[list[tuple[Store, RunStatus]], list[WorkerInfo]]:
        urls = {url for folder in folders if (url := private_url(folder.path))}
        known = self._private_stores
        self._private_stores = {url: known.get(url) or Store.from_url(url) for url in urls}
        for url in known.keys() - urls:
            await known[url].redis.aclose()
        live, workers = [], []
        for store in filter(None, [self.store, *self._private_stores.values()]):
            # A run's private Redis stops when the run ends, so its errors are not reported.
            with _collect_errors(problems if store is self.store else []):
                workers += await list_workers(store)
                for name in await list_runs(store):
                    with _collect_errors(problems if store is self.store else []):
                        live += [(store, status)] if (status := await find_run(store, name)) else []
        return live, workers


@contextlib.contextmanager
def _collect_errors(problems: list[str]) -> Iterator[None]:
    """Add an error to `problems` instead of raising it, so that one broken run or Redis does not hide the others."""
    try:
        yield
    except (UsageError, OSError) as problem:
        problems.append(str(problem))
