"""A compose service other than the main one. It has no supervisor, so the engine's own commands reach it."""

import asyncio
import os
import posixpath
import stat
import tempfile
from collections.abc import Sequence

from ...failures import BoxError
from ...host.cleanup import cleanup
from ...supervisor.files import LEFT_OUT, Entries
from ..archives import read_archive
from ..base import Finished
from ..engine import COMMAND_SECONDS, Engine, run_program

# The engine cannot leave files out, so all of a folder passes through a temporary file.
MAX_ARCHIVE_BYTES = 2**30


class Service:
    def __init__(self, engine: Engine, container: str) -> None:
        self._engine, self._container = engine, container

    async def run(self, argv: Sequence[str], timeout: float | None = None, user: str | None = None) -> Finished:
        options = [f"--user={user}"] if user else []
        return await run_program([self._engine.program, "exec", *options, self._container, *argv], os.environ, timeout)

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        name = posixpath.basename(path) or "root"
        with tempfile.TemporaryFile(dir=cleanup().scratch) as archive:

            def keep(data: bytes) -> None:
                if archive.tell() < MAX_ARCHIVE_BYTES:
                    archive.write(data)

            argv = [self._engine.program, "cp", f"{self._container}:{path}", "-"]
            result = await run_program(argv, os.environ, COMMAND_SECONDS, keep)
            if result.exit_code is None or archive.tell() >= MAX_ARCHIVE_BYTES:
                return {name: (LEFT_OUT, b"")}
            if result.exit_code:
                # Each engine has its own words for a missing path, so ask whether the container is what is missing.
                await self._engine.call("container", "inspect", "--format", "{{.Id}}", self._container)
                if archive.tell():
                    raise BoxError(f"cannot copy {path} from {self._container}: {result.stderr[-500:]}")
                return {}
            archive.seek(0)
            entries = await asyncio.to_thread(read_archive, archive, exclude, max_bytes)
        return entries if name in entries or not entries else {name: (stat.S_IFDIR | 0o755, b"")} | entries
