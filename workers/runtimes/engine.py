"""The docker and podman commands: finding one that works, and having an image ready."""

import asyncio
import os
import resource
import shlex
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ...schemas.encoding import decode
from ...schemas.task import Tree, unpack
from ..failures import BoxError, NotInstalled
from ..host.cache import exclusively_async
from ..host.cleanup import cleanup
from ..host.process import Process, Tail, within
from ..supervisor import files

OPTIONS_VARIABLE = "ROLLSTREAM_CONTAINER_OPTIONS"
LABEL = "rollstream.worker"
COMMAND_SECONDS = 120
# So that a group's rollouts do not each repeat a build that has just failed.
FAILURE_KEPT_SECONDS = 60
# An image is looked up again now and then, since a user may remove it.
IMAGE_KEPT_SECONDS = 60
_ENGINE_VARIABLES = ("PATH", "HOME", "DOCKER_", "CONTAINER", "XDG_")


@dataclass(frozen=True)
class Image:
    workdir: str
    user: str
    entrypoint: list[str]
    home: str | None
    was_cached: bool


class Engine:
    def __init__(self, name: str, program: str) -> None:
        self.name, self.program = name, program
        self._images: dict[str, tuple[Image, float]] = {}
        self._failures: dict[str, tuple[BoxError, float]] = {}
        self._label = f"{LABEL}={cleanup().scratch.name}"
        env = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_ENGINE_VARIABLES)]
        call = shlex.join(["env", *env, program])
        cleanup().add_cleanup_script(
            name, f'ids=$({call} ps -aq --filter label={self._label}) && [ "$ids" ] && {call} rm -f $ids'
        )

    def run_options(self) -> list[str]:
        # The supervisor's stdout is the agent's traffic, which no log should keep.
        options = ["--rm", "--interactive", "--label", self._label, "--log-driver", "none", "--stop-timeout", "0"]
        if self.name == "podman":
            # Its default limits are above what a confined worker may grant, and it hands on the proxy's password.
            ceiling = int(Path("/proc/sys/kernel/pid_max").read_text()) if Path("/proc").exists() else 2**15
            for name, limit, most in (
                ("nofile", resource.RLIMIT_NOFILE, 2**20),
                ("nproc", resource.RLIMIT_NPROC, ceiling),
            ):
                hard = resource.getrlimit(limit)[1]
                options += ["--ulimit", f"{name}={most if hard < 0 else min(hard, most)}"]
            options += ["--http-proxy=false"]
        else:
            options += ["--init=false"]
        return options + shlex.split(os.environ.get(OPTIONS_VARIABLE, ""))

    async def call(self, *args: str, seconds: float = COMMAND_SECONDS) -> str:
        """Its stdout. Raises BoxError."""
        stdout, stderr = Tail(2**20), Tail(3000)
        process = await Process.spawn([self.program, *args], os.environ, "/", stdout, stderr)
        try:
            process.close_stdin()
            if not await within(seconds, process.exited):
                raise BoxError(f"{self.name} {args[0]} took over {seconds:g} s")
            if process.exited.result():
                raise BoxError(f"{self.name} {args[0]} failed:\n{str(stdout)[-2000:]}{stderr}".strip())
            return str(stdout)
        finally:
            await process.close()

    async def image(self, name: str, build: Tree | None, seconds: float) -> Image:
        """Pull or build it, if this host lacks it. Of all its workers, one does that and the others wait."""
        if (known := self._images.get(name)) and time.monotonic() < known[1]:
            return known[0]
        async with exclusively_async(f"{self.name} {name}"):
            if (failed := self._failures.get(name)) and time.monotonic() < failed[1]:
                raise BoxError(str(failed[0]))
            if (known := self._images.get(name)) and time.monotonic() < known[1]:
                return known[0]
            try:
                image = await self._inspect(name)
            except BoxError:
                await self._fetch(name, build, seconds)
                image = replace(await self._inspect(name), was_cached=False)
            self._images[name] = replace(image, was_cached=True), time.monotonic() + IMAGE_KEPT_SECONDS
            return image

    async def _inspect(self, name: str) -> Image:
        config = decode(await self.call("image", "inspect", "--format", "{{json .Config}}", "--", name)) or {}
        home = next((item[5:] for item in config.get("Env") or () if item.startswith("HOME=/")), None)
        return Image(
            config.get("WorkingDir") or "", config.get("User") or "0", config.get("Entrypoint") or [], home, True
        )

    async def _fetch(self, name: str, build: Tree | None, seconds: float) -> None:
        try:
            if not build:
                await self.call("pull", "--", _in_full(name), seconds=seconds)
                return
            # In its own format, podman ignores SHELL.
            as_docker_would = ["--format", "docker"] if self.name == "podman" else []
            with tempfile.TemporaryDirectory(prefix="build-", dir=cleanup().scratch) as context:
                await asyncio.to_thread(files.write, context, unpack(build))
                await self.call("build", *as_docker_would, "--force-rm", "--tag", name, context, seconds=seconds)
        except BoxError as error:
            self._failures[name] = error, time.monotonic() + FAILURE_KEPT_SECONDS
            raise


def _in_full(name: str) -> str:
    """A name with no registry is on Docker Hub, which podman does not assume."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{name}"


@cache
def find_engine(name: str) -> Engine:
    """Raises NotInstalled."""
    if not (program := shutil.which(name)):
        raise NotInstalled(f"the {name} runtime needs the program {name}; install it, or use another runtime")
    try:
        probe = subprocess.run([program, "ps", "--quiet"], capture_output=True, text=True, timeout=30, check=False)
        problem = probe.stderr.strip()[-500:] or "no reason given" if probe.returncode else ""
    except subprocess.TimeoutExpired:
        problem = "no answer in 30 s"
    if problem:
        raise NotInstalled(
            f"{name} does not work here ({problem}); start its engine, open it to this user, or use another runtime"
        )
    return Engine(name, program)
