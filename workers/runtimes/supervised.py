"""The base class of the runtimes whose boxes have a supervisor.

The supervisor handles the box's processes and files, so the worker never follows a path that an agent controls.
"""

import asyncio
import io
import os
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...configs.runtime import RuntimeConfig
from ...schemas.encoding import decode
from ..failures import NotInstalled, Unsupported
from ..host.process import LiveProcess, Receiver
from ..supervisor.files import Entries, text_entries
from .archives import read_archive
from .base import Runtime, Service
from .limits.chosen import Limits, Obstacles
from .limits.counters import FILES
from .proxies import with_direct_gateway
from .supervisor_client import Refused, SupervisorClient

ClientT = TypeVar("ClientT", bound=SupervisorClient)

SUPERVISOR = str(Path(__file__).resolve().parent.parent / "supervisor")
SUPERVISOR_OPTIONS = ("-S", "-E", "-B", "-X", "utf8")
DEFAULT_WORKDIR = "/workspace"
WAITING = ["sh", "-c", "while sleep 3600; do :; done"]
"""The command that an image's ENTRYPOINT is given."""
_COUNTERS = [*FILES[2], *(f"{name.partition('.')[0]}/{name}" for name in FILES[1])]


class Supervised(Runtime, Generic[ClientT]):
    def __init__(self, config: RuntimeConfig, supervisor: ClientT) -> None:
        super().__init__(config)
        self._supervisor = supervisor
        self._env: dict[str, str] = {}
        self._inherited: dict[str, str] = {}
        """The supervisor's own proxy variables, which every program in the box inherits."""
        self._origins: dict[Service, str] = {}
        self._limits = Limits()

    @abstractmethod
    def obstacles(self) -> Obstacles:
        """Return the limits that this runtime cannot enforce here."""

    async def _become(self, user: str, images_home: str | None) -> None:
        try:
            users_home = os.fsdecode(await self._supervisor.call("become", user))
        except Refused as error:
            raise Unsupported(str(error)) from None
        self.home = await self._make_dirs(images_home or users_home)

    async def _read_own_control_group(self) -> dict[str, str]:
        """A container sees its own group, of either version, under /sys/fs/cgroup."""
        reads = (self.read_file(f"/sys/fs/cgroup/{name}", 2**16) for name in _COUNTERS)
        found = zip(_COUNTERS, await asyncio.gather(*reads, return_exceptions=True), strict=True)
        return {Path(name).name: text.decode(errors="replace") for name, text in found if isinstance(text, bytes)}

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
