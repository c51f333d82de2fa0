"""The base class of the bwrap and container runtimes.

A supervisor inside the box handles its processes and files, so the worker never follows a path that an agent controls.
"""

import asyncio
import io
import os
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ...configs.runtime import RuntimeConfig
from ...schemas.encoding import decode
from ..failures import NotInstalled
from ..host.cleanup import cleanup
from ..host.process import LiveProcess, Receiver
from ..host.reaper import remove_tree
from ..supervisor.files import Entries, text_entries
from .archives import read_archive
from .base import Runtime, Service
from .proxies import with_direct_gateway
from .supervisor_client import SupervisorClient

SUPERVISOR = str(Path(__file__).resolve().parent.parent / "supervisor")
SUPERVISOR_OPTIONS = ("-S", "-E", "-B", "-X", "utf8")
DEFAULT_WORKDIR = "/workspace"


class Sandbox(Runtime):
    close_seconds: ClassVar[float] = 5

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._root: Path | None = None
        self._supervisor = SupervisorClient()
        self._env: dict[str, str] = {}
        self._inherited: dict[str, str] = {}
        """The supervisor's own proxy variables, which every program in the box inherits."""
        self._origins: dict[Service, str] = {}

    @abstractmethod
    async def _boot(self, root: Path) -> None:
        """Start the supervisor, and set `id`, `workspace` and `home`. `root` is an empty host folder for this box."""

    async def _after_close(self, exited_cleanly: bool) -> None:
        """Clean up after the supervisor has stopped. `exited_cleanly` is false if it failed or had to be killed."""

    async def start(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="box-", dir=cleanup().scratch))
        await self._boot(self._root)

    async def _make_dirs(self, *folders: str) -> str:
        """Create the folders that are missing.

        Return the real path of the last one, because later writes do not follow symlinks.
        """
        return os.fsdecode(await self._supervisor.call("make_dirs", folders))

    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> LiveProcess:
        env = with_direct_gateway({"HOME": self.home, **self._env, **self.plan.env, **env}, self._inherited)
        if process := await self._supervisor.spawn(argv, env, self.workspace, on_stdout, on_stderr):
            return process
        raise NotInstalled(
            f"{argv[0]!r} is not an executable program in the {self.config.type} box; "
            "install it there, or give its full path and name its folder in harness.mounts"
        )

    def raise_if_lost(self) -> None:
        self._supervisor.raise_if_lost()

    async def reach(self, service: Service) -> str:
        if service not in self._origins:
            self._origins[service] = f"http://127.0.0.1:{await self._supervisor.listen(service)}"
        return self._origins[service]

    async def write_files(self, folder: str, files: Mapping[str, str]) -> None:
        await self.write_entries(folder, text_entries(dict(files)))

    async def write_entries(self, folder: str, entries: Entries, emptied: bool = False) -> None:
        await self._supervisor.call("write", folder, entries, emptied)

    async def read_file(self, path: str, limit: int) -> bytes | None:
        found = await self._supervisor.call("read", path, limit)
        return found[1:] if found else None

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        return read_archive(io.BytesIO(await self._supervisor.call("archive", path, list(exclude), max_bytes)))

    async def collect(self, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
        return decode(await self._supervisor.call("collect", self.workspace, list(globs), max_bytes, list(exclude)))

    async def end_processes(self) -> None:
        await self._supervisor.call("end_processes")

    async def close(self) -> None:
        if root := self._root:
            self._root = None
            try:
                await self._after_close(await self._supervisor.close(self.close_seconds))
            finally:
                await asyncio.to_thread(remove_tree, str(root))
