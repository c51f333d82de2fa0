"""The base class of the bwrap and container runtimes, whose boxes share the worker's host and its disk."""

import asyncio
import contextlib
import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from ...configs.runtime import RuntimeConfig
from ..failures import BoxError
from ..host.cleanup import cleanup
from ..host.disk import DiskWatch, bytes_in
from ..host.reaper import remove_tree
from .limits.chosen import DISK_RESERVE_BYTES
from .limits.counters import read_usage
from .supervised import Supervised
from .supervisor_client import PipeClient


class Sandbox(Supervised[PipeClient]):
    close_seconds: ClassVar[float] = 5

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config, PipeClient())
        self._root: Path | None = None
        self._disk: DiskWatch | None = None
        self._other_disks: list[str] = []
        """The host's folders, beside the worker's own, that hold the box's files."""
        self._filled_own_disk = False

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
