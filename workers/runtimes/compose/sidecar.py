"""A compose service other than the main one. It has no supervisor, so the engine's own commands reach it."""

import os
import posixpath
from collections.abc import Sequence

from ...failures import BoxError
from ...supervisor.files import Entries
from ..archives import Spool
from ..base import Finished
from ..engine import COMMAND_SECONDS, Engine, run_program


class Service:
    def __init__(self, engine: Engine, container: str) -> None:
        self._engine, self._container = engine, container

    async def run(self, argv: Sequence[str], timeout: float | None = None, user: str | None = None) -> Finished:
        options = [f"--user={user}"] if user else []
        return await run_program([self._engine.program, "exec", *options, self._container, *argv], os.environ, timeout)

    async def read_tree(self, path: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        with Spool() as spool:
            argv = [self._engine.program, "cp", f"{self._container}:{path}", "-"]
            result = await run_program(argv, os.environ, COMMAND_SECONDS, spool.add)
            if result.exit_code is None or (result.exit_code and not spool.is_empty):
                raise BoxError(f"cannot copy {path} from {self._container}: {result.stderr[-500:] or 'it timed out'}")
            if result.exit_code:
                # Each engine has its own words for a missing path, so ask whether the container is what is missing.
                await self._engine.call("container", "inspect", "--format", "{{.Id}}", self._container)
            return await spool.read(posixpath.basename(path), exclude, max_bytes)
