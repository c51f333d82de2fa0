"""The base class of the bwrap and container runtimes.

A supervisor inside the box handles its processes and files, so the worker never follows a path that an agent controls.
"""

import asyncio
import contextlib
import io
import os
import tempfile
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from ...configs.runtime import RuntimeConfig
from ...schemas.encoding import decode
from ..failures import BoxError, NotInstalled
from ..host.cleanup import cleanup
from ..host.disk import DiskWatch, bytes_in
from ..host.process import LiveProcess, Receiver
from ..host.reaper import remove_tree
from ..supervisor.files import Entries, text_entries
from .archives import read_archive
from .base import Runtime, Service
from .limits.chosen import DISK_RESERVE_BYTES, Limits, Obstacles
from .limits.counters import read_usage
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
        self._limits = Limits()
        self._disk: DiskWatch | None = None
        self._other_disks: list[str] = []
        """The host's folders, beside the worker's own, that hold the box's files."""
        self._filled_own_disk = False

    @abstractmethod
    def obstacles(self) -> Obstacles:
        """Return the limits that this runtime cannot enforce on this host."""

    @abstractmethod
    async def _read_control_group(self) -> dict[str, str]:
        """Return the content of those of `counters.FILES` that the box has."""

    async def _measure_files(self) -> int:
        return await bytes_in(self._root) if self._root else 0

    @abstractmethod
    async def _boot(self, root: Path) -> None:
        """Start the supervisor, and set `id`, `workspace` and `home`. `root` is an empty host folder for this box."""

    async def _before_close(self) -> None:
        """End what closing the supervisor's input does not end."""

    async def _after_close(self, exited_cleanly: bool) -> None:
        """Clean up after the supervisor has stopped. `exited_cleanly` is false if it failed or had to be killed."""

    async def start(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="box-", dir=cleanup().scratch))
        self._disk = DiskWatch(self._other_disks)
        await self._boot(self._root)
        if self._limits.disk:
            await self._supervisor.call("reserve", DISK_RESERVE_BYTES)

    async def make_room(self) -> None:
        if self._limits.disk:
            await self._check_own_disk()
            await self._supervisor.call("reserve", 0)
        if "processes" in read_usage(await self._read_control_group(), self._limits).get("limits_met", ()):
            await self.end_processes()

    async def usage(self) -> dict[str, Any]:
        usage = read_usage(await self._read_control_group(), self._limits)
        host_disk = await self._disk.usage(self._measure_files) if self._disk else {}
        await self._check_own_disk()
        has_met_disk = host_disk.pop("limits_met", None) or self._filled_own_disk
        lists = {
            "limits_met": usage.pop("limits_met", []) + (["disk"] if has_met_disk else []),
            "not_enforced": self._limits.not_enforced,
        }
        return usage | host_disk | {key: value for key, value in lists.items() if value}

    async def _check_own_disk(self) -> None:
        if self._limits.disk and self._supervisor.is_open:
            with contextlib.suppress(BoxError):
                self._filled_own_disk |= bool(await self._supervisor.call("is_disk_full"))

    async def make_folder(self, path: str) -> str:
        return await self._make_dirs(path)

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
            if self._disk:
                self._disk.close()
            try:
                try:
                    await self._before_close()
                finally:
                    await self._after_close(await self._supervisor.close(self.close_seconds))
            finally:
                await asyncio.to_thread(remove_tree, str(root))
