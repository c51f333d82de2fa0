"""Finds the runs to show: the run folders under the dashboard's folder, and the runs in Redis."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ...configs.errors import UsageError, suggest
from ...pipeline.redis.specs import fetch_spec
from ...pipeline.redis.status import RunStatus, WorkerInfo, find_run, list_runs, list_workers
from ...pipeline.redis.store import Store
from ...pipeline.results.folder import RunFolder
from ...schemas.job import RunSpec
from ...workers.local.private_link import private_url
from .run_view import RunView


class Catalog:
    def __init__(self, root: Path, store: Store | None) -> None:
        self.root, self.store = root, store
        self.runs: dict[str, RunView] = {}
        self.workers: list[WorkerInfo] = []
        self.problems: list[str] = []
        self._private_stores: dict[str, Store] = {}
        self._specs: dict[Path, tuple[int, RunSpec]] = {}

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
        folders = list(self._folders(problems))
        live, workers = await self._ask_redis([folder for _, folder, _ in folders], problems)
        runs = {name: self._view(name, spec, folder) for name, folder, spec in folders}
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

    def _view(self, name: str, spec: RunSpec, folder: RunFolder | None) -> RunView:
        view = self.runs.get(name)
        if not view or view.spec.uid != spec.uid or bool(view.folder) != bool(folder):
            return RunView(name, spec, folder)
        view.spec = view.results.spec = spec
        return view

    def _folders(self, problems: list[str]) -> Iterator[tuple[str, RunFolder, RunSpec]]:
        for traces in (found for depth in range(3) for found in self.root.glob("*/" * depth + "traces.jsonl")):
            folder = RunFolder(traces.parent)
            name = self.root.resolve().name if folder.path == self.root else str(folder.path.relative_to(self.root))
            with _collect_errors(problems):
                changed = folder.config_path.stat().st_mtime_ns if folder.config_path.exists() else 0
                if self._specs.get(folder.path, (None,))[0] != changed:
                    self._specs[folder.path] = changed, folder.read_spec()
                yield name, folder, self._specs[folder.path][1]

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
