"""Lets one seat use a box that another seat, or the caller, owns."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..clock import AgentClock
from ..host.process import LiveProcess, Receiver
from ..supervisor.files import Entries
from .base import Runtime, Service, Sidecar


class Borrowed(Runtime):
    """A view of the owner's box with the same files and workspace, but its own HOME.

    It kills only the process groups that it started.
    """

    def __init__(self, box: Runtime) -> None:
        super().__init__(box.config)
        self._box = box
        self._processes: list[LiveProcess] = []
        self.id, self.workspace, self.plan, self.arch = box.id, box.workspace, box.plan, box.arch
        self.home = f"{box.home}/.{secrets.token_hex(3)}"

    async def start(self) -> None:
        await self._box.write_files(self.home, {})

    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> LiveProcess:
        self._processes.append(await self._box.open_process(argv, {"HOME": self.home, **env}, on_stdout, on_stderr))
        return self._processes[-1]

    async def write_files(self, folder: str, files: Mapping[str, str]) -> None:
        await self._box.write_files(folder, files)

    async def write_entries(self, folder: str, entries: Entries, emptied: bool = False) -> None:
        await self._box.write_entries(folder, entries, emptied)

    async def make_folder(self, path: str) -> str:
        return await self._box.make_folder(path)

    async def read_file(self, path: str, limit: int) -> bytes | None:
        return await self._box.read_file(path, limit)

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        return await self._box.read_tree(path, exclude, max_bytes)

    async def become(self, user: str | None) -> None:
        await self._box.become(user)

    async def set_network(self, connected: bool) -> None:
        await self._box.set_network(connected)

    def sidecar(self, service: str) -> Sidecar:
        return self._box.sidecar(service)

    async def usage(self) -> dict[str, Any]:
        return await self._box.usage()

    async def collect(self, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
        return await self._box.collect(globs, max_bytes, exclude)

    async def reach(self, service: Service) -> str:
        return await self._box.reach(service)

    def host_path(self, path: str) -> str:
        return self._box.host_path(path)

    def host_program(self, path: str) -> str:
        return self._box.host_program(path)

    def raise_if_lost(self) -> None:
        self._box.raise_if_lost()

    def stop_while_unreachable(self, clock: AgentClock) -> None:
        self._box.stop_while_unreachable(clock)

    async def catch_up(self) -> None:
        await self._box.catch_up()

    async def end_processes(self) -> None:
        while self._processes:
            await self._processes.pop().close()

    async def close(self) -> None:
        await self.end_processes()
        # Remove this HOME, since the agent may have saved its gateway secret there.
        await self._box.run(["rm", "-rf", self.home])
