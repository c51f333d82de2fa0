"""Wraps the docker and podman commands: checks that one works, and pulls or builds images."""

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
from .proxies import PROXY_VARIABLES, proxies_in

OPTIONS_VARIABLE = "ROLLSTREAM_CONTAINER_OPTIONS"
LABEL = "rollstream.worker"
COMMAND_SECONDS = 120
# A failed build or pull is remembered this long, so that the other rollouts of a group do not each repeat it.
FAILURE_KEPT_SECONDS = 60
# An image is inspected again after this long, since a user may have removed it.
IMAGE_KEPT_SECONDS = 60
_ENGINE_VARIABLES = ("PATH", "HOME", "DOCKER_", "CONTAINER", "XDG_")


@dataclass(frozen=True)
class Image:
    workdir: str
    user: str
    entrypoint: list[str]
    home: str | None
    was_cached: bool
    proxies: dict[str, str]
    """The proxy variables that the image itself sets."""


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

    def run_options(self, image: Image) -> list[str]:
        # Logging is off because the supervisor's stdout carries the agent's traffic, which must not be stored.
        options = ["--rm", "--interactive", "--label", self._label, "--log-driver", "none", "--stop-timeout", "0"]
        if self.name == "podman":
            # Podman's default ulimits can exceed what a restricted worker may grant, so cap them at the worker's own.
            # Podman also passes the host's proxy variables, which may contain a password, so turn that off.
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
            # Docker sets each of these from `proxies` in its config.json, password included, unless an option sets it.
            for name in PROXY_VARIABLES:
                options += ["--env", f"{name}={image.proxies.get(name, '')}"]
        return options + shlex.split(os.environ.get(OPTIONS_VARIABLE, ""))

    async def call(self, *args: str, seconds: float = COMMAND_SECONDS) -> str:
        """Run a docker or podman command and return its stdout. Raises BoxError if it fails or times out."""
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
        """Return the image, first pulling or building it if this host lacks it.

        Only one of the host's workers does that, while the others wait.
        """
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
        workdir, user = config.get("WorkingDir") or "", config.get("User") or "0"
        return Image(workdir, user, config.get("Entrypoint") or [], home, True, proxies_in(config.get("Env") or ()))

    async def _fetch(self, name: str, build: Tree | None, seconds: float) -> None:
        try:
            if not build:
                await self.call("pull", "--", _with_registry(name), seconds=seconds)
                return
            # Podman ignores the SHELL instruction unless it builds in Docker's format.
            format_options = ["--format", "docker"] if self.name == "podman" else []
            with tempfile.TemporaryDirectory(prefix="build-", dir=cleanup().scratch) as context:
                await asyncio.to_thread(files.write, context, unpack(build))
                await self.call("build", *format_options, "--force-rm", "--tag", name, context, seconds=seconds)
        except BoxError as error:
            self._failures[name] = error, time.monotonic() + FAILURE_KEPT_SECONDS
            raise


def _with_registry(name: str) -> str:
    """Prefix an image name that has no registry with docker.io, since podman does not assume Docker Hub."""
    first, slash, _ = name.partition("/")
    return name if slash and (first == "localhost" or "." in first or ":" in first) else f"docker.io/{name}"


@cache
def find_engine(name: str) -> Engine:
    """Return the engine "docker" or "podman". Raises NotInstalled if it is missing or does not work."""
    if not (program := shutil.which(name)):
        raise NotInstalled(f"the {name} runtime needs the program {name}; install it, or use another runtime")
    try:
        probe = subprocess.run([program, "ps", "--quiet"], capture_output=True, text=True, timeout=30, check=False)
        problem = probe.stderr.strip()[-500:] or "no reason given" if probe.returncode else ""
    except subprocess.TimeoutExpired:
        problem = "no answer in 30 s"
    if problem:
        raise NotInstalled(
            f"{name} does not work here ({problem}); start its engine, give this user access, or use another runtime"
        )
    return Engine(name, program)
