"""The subprocess runtime: runs programs on the worker's host, as the worker's user.

It cleans up after them, but does not isolate them.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...configs.runtime import RuntimeConfig, SubprocessConfig
from ..failures import NotInstalled
from ..host.cleanup import cleanup
from ..host.disk import DiskWatch, bytes_in
from ..host.process import Process, Receiver
from ..host.reaper import kill_escaped_processes, remove_tree
from ..supervisor import artifacts
from ..supervisor.files import text_entries, write
from .base import Runtime
from .namespace import Namespace, unshare_command
from .namespace_pool import namespace_pool
from .proxies import with_direct_gateway

FOLDERS = ("workspace", "home", "tmp")


class SubprocessRuntime(Runtime):
    config_type = SubprocessConfig

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._root: Path | None = None
        self._disk: DiskWatch | None = None
        self._namespace: Namespace | None = None
        self._processes: list[Process] = []
        # This lock makes concurrent starts share one namespace, and keeps `end_processes` from missing a process that
        # is still starting.
        self._processes_lock = asyncio.Lock()

    async def start(self) -> None:
        self._disk = DiskWatch()
        self._root = root = Path(tempfile.mkdtemp(prefix="box-", dir=cleanup().scratch))
        for name in FOLDERS:
            (root / name).mkdir()
        self.id, self.workspace, self.home = root.name, str(root / "workspace"), str(root / "home")
        self._env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": self.home,
            "TMPDIR": str(root / "tmp"),
            "LANG": "C.UTF-8",
        }

    async def open_process(
        self, argv: Sequence[str], env: Mapping[str, str], on_stdout: Receiver, on_stderr: Receiver
    ) -> Process:
        env = with_direct_gateway({**self._env, **env})
        # Recreate the workspace if the agent removed it, because its work must still be verified.
        write(self.workspace, {})
        if not shutil.which(str(Path(self.workspace, argv[0])) if "/" in argv[0] else argv[0], path=env["PATH"]):
            raise NotInstalled(
                f"{argv[0]!r} is not an executable program on this worker; install it, or give its full path "
                "({config_dir} stands for the config's folder). Write each word of the command as a separate list item"
            )
        async with self._processes_lock:
            if not self._namespace and (command := unshare_command()):
                self._namespace = await namespace_pool().take(command)
            spawn = self._namespace.spawn if self._namespace else Process.spawn
            self._processes.append(await spawn(argv, env, self.workspace, on_stdout, on_stderr))
            return self._processes[-1]

    async def write_files(self, folder: str, files: Mapping[str, str]) -> None:
        await asyncio.to_thread(write, folder, text_entries(dict(files)))

    async def collect(self, globs: Sequence[str], max_bytes: int, exclude: Collection[str]) -> dict[str, Any]:
        return await asyncio.to_thread(artifacts.collect, Path(self.workspace), globs, max_bytes, exclude)

    async def end_processes(self) -> None:
        async with self._processes_lock:
            if namespace := self._namespace:
                self._namespace = None
                await namespace_pool().give_back(namespace, all(process.exited.done() for process in self._processes))
            elif self._processes:
                # Each process that we start also leads a session. Skip any whose pid may have been reused by an
                # unrelated process.
                sessions = {process.pid for process in self._processes if process.owns_its_id}
                await asyncio.to_thread(
                    kill_escaped_processes, sessions, str(Path(self.home).parent), set(cleanup().groups)
                )
            for process in self._processes:
                await process.close()
            self._processes.clear()

    async def usage(self) -> dict[str, Any]:
        return await self._disk.usage(partial(bytes_in, self._root)) if self._disk and self._root else {}

    async def close(self) -> None:
        if self._disk:
            self._disk.close()
        await self.end_processes()
        if root := self._root:
            self._root = None
            if not _remove_if_empty(root):
                await asyncio.to_thread(remove_tree, str(root))


def _remove_if_empty(root: Path) -> bool:
    """Remove a box in which nothing was written, which takes less time than handing the work to a thread."""
    try:
        for folder in (*(root / name for name in FOLDERS), root):
            folder.rmdir()
    except OSError:
        return False
    return True
