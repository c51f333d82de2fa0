"""Finds the runs to show: the run folders under the dashboard's folder, and the runs in Redis."""

import asyncio

from ...configs.errors import UsageError, suggest
from ...pipeline.files.base import Files
from ...pipeline.redis.status import WorkerInfo
from ...pipeline.redis.store import Store
from ...schemas.job import RunSpec
from ...workers.local.private_link import private_url
from .folders import Folders, FoundFolder
from .redis_view import RedisView
from .run_view import RunView


class NoSuchRun(UsageError):
    """The run may yet appear, so its page keeps asking."""


class Catalog:
    def __init__(self, root: Files, store: Store | None) -> None:
        self.root, self.store = root, store
        self.runs: dict[str, RunView] = {}
        self.workers: list[WorkerInfo] = []
        self.problems: list[str] = []
        self._fleet = [RedisView(store)] if store else []
        self._private: dict[str, RedisView] = {}
        self._folders, self._finding = Folders(root), asyncio.Lock()

    async def aclose(self) -> None:
        for redis in (*self._fleet, *self._private.values()):
            await redis.close()

    async def find(self, name: str) -> RunView:
        if name not in self.runs:
            similar = f"; {suggest(name, self.runs)}" * bool(self.runs)
            fleet = "" if self.store else " (to watch a fleet, start the dashboard with --redis URL)"
            raise NoSuchRun("\n".join([*self.problems, f"There is no run {name!r} here yet{fleet}{similar}"]))
        await (view := self.runs[name]).catch_up()
        return view

    async def refresh(self) -> None:
        folders, problems = await self._find_folders()
        servers = await self._ask_redis(folders)
        live = {status.uid: (redis, status) for redis in servers for status in redis.runs}
        stored = {it.spec.uid for it in folders}
        unstored = [await redis.spec(status) for redis, status in live.values() if status.uid not in stored]
        runs = {it.name: self._view(it.name, it.spec, it) for it in folders}
        for spec in filter(None, unstored):
            name = f"{spec.name}@redis" if spec.name in runs else spec.name
            runs[name] = self._view(name, spec, None)
        for view in runs.values():
            # While the fleet's Redis is away, any unfinished run may be one of its runs.
            view.redis, view.status = live.get(view.spec.uid, (next(iter(self._fleet), None), None))
        problems += [problem for redis in servers for problem in (redis.outage, *redis.problems) if problem]
        self.runs, self.problems = runs, list(dict.fromkeys(problems))
        self.workers = [worker for redis in servers for worker in redis.workers]

    def _view(self, name: str, spec: RunSpec, found: FoundFolder | None) -> RunView:
        view = self.runs.get(name)
        if not view or view.spec.uid != spec.uid or bool(view.folder) != bool(found):
            return RunView(name, spec, found)
        view.spec = view.results.spec = spec
        view.found = found
        return view

    async def _find_folders(self) -> tuple[list[FoundFolder], list[str]]:
        """Return the folders, and the problems of those that are broken."""
        try:
            async with self._finding:
                found = await asyncio.to_thread(self._folders.find)
        except (UsageError, OSError) as problem:
            found = [problem]
        problems = [str(it) for it in found if isinstance(it, Exception)]
        return [it for it in found if isinstance(it, FoundFolder)], problems

    async def _ask_redis(self, folders: list[FoundFolder]) -> list[RedisView]:
        # A private Redis is followed until it ends, even if the folder that led to it is removed before that.
        for url in {url for it in folders if (url := private_url(it.folder.path))} - self._private.keys():
            self._private[url] = RedisView(Store.from_url(url), is_private=True)
        await asyncio.gather(*(redis.refresh() for redis in (*self._fleet, *self._private.values())))
        for redis in [self._private.pop(url) for url, it in list(self._private.items()) if it.has_ended]:
            await redis.close()
        return [*self._fleet, *self._private.values()]
