"""Runs Docker Compose, against Docker or against podman's service for Docker's API."""

import asyncio
import shutil
import subprocess
from functools import cache
from pathlib import Path

from ...failures import BoxError, NotInstalled
from ...host.cleanup import cleanup
from ...host.process import Process, Tail
from ..engine import Engine, call_program


@cache
def find_compose(engine: Engine) -> tuple[str, ...]:
    """Return the command. Raises NotInstalled."""
    commands = [(program,) for program in [shutil.which("docker-compose")] if program]
    for command in commands if engine.is_podman else [(engine.program, "compose"), *commands]:
        # Version 1 has no `up --wait`.
        if b"--wait" in subprocess.run([*command, "up", "--help"], capture_output=True, check=False).stdout:
            # The engine may still be creating what a killed compose asked for, so this is done twice.
            kinds = (("ps -a", "rm -fv"), ("network ls", "network rm"), ("volume ls", "volume rm"))
            removal = "".join(engine.removal_script(*kind) for kind in kinds)
            in_use = f'set -- {cleanup().scratch}/box-*/compose.json; [ -e "$1" ] || exit\n'
            cleanup().add_cleanup_script(f"{engine.name}-compose", f"{removal}{in_use}sleep 2\n{removal}")
            return command
    wanted = "the program docker-compose" if engine.is_podman else "`docker compose`"
    raise NotInstalled(f"the task has a compose file, which needs {wanted}, version 2 or later; install it")


class ComposeProgram:
    """Runs the commands of one project, whose file is `folder`/compose.json."""

    def __init__(self, engine: Engine, project: str, folder: Path) -> None:
        self._engine, self._folder = engine, folder
        self.file = folder / "compose.json"
        self._argv = [*find_compose(engine), "--ansi=never", f"--project-name={project}", f"--file={self.file}"]
        self._env = dict(engine.variables)
        self._service: Process | None = None

    async def open(self) -> None:
        if not self._engine.is_podman:
            return
        socket, output = self._folder / "api", Tail(2000)
        argv = [self._engine.program, "system", "service", "--time=0", f"unix://{socket}"]
        self._service = await Process.spawn(argv, self._env, "/", output, output)
        self._env = {name: it for name, it in self._env.items() if not name.startswith("DOCKER_")}
        self._env["DOCKER_HOST"] = f"unix://{socket}"
        while not socket.exists():
            if self._service.exited.done():
                raise BoxError(f"podman's service for compose did not start: {output}")
            await asyncio.sleep(0.02)

    async def call(self, *args: str, seconds: float) -> str:
        return await call_program(f"compose {args[0]}", [*self._argv, *args], self._env, seconds)

    async def close(self) -> None:
        if self._service:
            await self._service.stop(patience=0.05)
            await self._service.close()
