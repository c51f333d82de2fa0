"""Wraps the docker and podman commands: checks that one works, and calls it."""

import os
import resource
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ...schemas.encoding import decode, dig
from ..failures import BoxError, NotInstalled
from ..host.cleanup import cleanup
from ..host.process import Process, Receiver, Tail, within
from .base import OUTPUT_TAIL_BYTES, Finished
from .proxies import PROXY_VARIABLES

OPTIONS_VARIABLE = "ROLLSTREAM_CONTAINER_OPTIONS"
LABEL = "rollstream.worker"
COMMAND_SECONDS = 120
_ENGINE_VARIABLES = ("PATH", "HOME", "DOCKER_", "CONTAINER", "XDG_")


class Engine:
    def __init__(self, name: str, program: str, info: dict[str, Any]) -> None:
        self.name, self.program, self.info = name, program, info
        # Some systems install podman under the name docker too.
        self.is_podman = "host" in info
        self.storage: str | None = info.get("DockerRootDir") or dig(info, "store", "graphRoot")
        """The folder that holds the containers' files."""
        self.labels = {LABEL: cleanup().scratch.name}
        self.label = f"{LABEL}={cleanup().scratch.name}"
        self.variables = {name: value for name, value in os.environ.items() if name.startswith(_ENGINE_VARIABLES)}
        """Those of the worker's variables that say how to reach the engine."""
        cleanup().add_cleanup_script(name, self.removal_script("ps -a", "rm -fv"))

    def removal_script(self, listing: str, removal: str) -> str:
        """Return a line of shell that lists this worker's things of one kind, and removes them."""
        call = shlex.join(["env", *(f"{name}={value}" for name, value in self.variables.items()), self.program])
        return f'ids=$({call} {listing} -q --filter label={self.label}) && [ "$ids" ] && {call} {removal} $ids\n'

    def ulimits(self) -> dict[str, int]:
        """Podman's default ulimits can exceed what a restricted worker may grant, so cap them at the worker's own."""
        if not self.is_podman:
            return {}
        ceiling = int(Path("/proc/sys/kernel/pid_max").read_text()) if Path("/proc").exists() else 2**15
        limits = {"nofile": (resource.RLIMIT_NOFILE, 2**20), "nproc": (resource.RLIMIT_NPROC, ceiling)}
        return {
            name: most if (hard := resource.getrlimit(kind)[1]) < 0 else min(hard, most)
            for name, (kind, most) in limits.items()
        }

    def run_options(self, image_proxies: Mapping[str, str]) -> list[str]:
        # Logging is off because the supervisor's stdout carries the agent's traffic, which must not be stored.
        options = ["--rm", "--interactive", "--label", self.label, "--log-driver", "none", "--stop-timeout", "0"]
        options += [f"--ulimit={name}={value}" for name, value in self.ulimits().items()]
        if self.is_podman:
            # Podman passes the host's proxy variables, which may contain a password, so turn that off.
            options += ["--http-proxy=false"]
        else:
            options += ["--init=false"]
            # Docker sets each of these from `proxies` in its config.json, password included, unless an option sets it.
            for name in PROXY_VARIABLES:
                options += ["--env", f"{name}={image_proxies.get(name, '')}"]
        return options + shlex.split(os.environ.get(OPTIONS_VARIABLE, ""))

    def gpu_options(self, count: int) -> list[str]:
        if self.is_podman:
            return [f"--device=nvidia.com/gpu={number}" for number in range(count)]
        return [f"--gpus={count}"] if count else []

    async def call(self, *args: str, seconds: float = COMMAND_SECONDS) -> str:
        """Run a docker or podman command and return its stdout. Raises BoxError if it fails or times out."""
        return await call_program(f"{self.name} {args[0]}", [self.program, *args], os.environ, seconds)


async def run_program(
    argv: Sequence[str], env: Mapping[str, str], seconds: float | None, on_stdout: Receiver | None = None
) -> Finished:
    """Run a program on the worker's host. If `on_stdout` is given, it gets the output instead of the result."""
    stdout, stderr = Tail(2**20), Tail(OUTPUT_TAIL_BYTES)
    process = await Process.spawn(argv, env, "/", on_stdout or stdout, stderr)
    try:
        process.close_stdin()
        in_time = await within(seconds, process.exited)
        return Finished(process.exited.result() if in_time else None, str(stdout), str(stderr))
    finally:
        await process.close()


async def call_program(what: str, argv: Sequence[str], env: Mapping[str, str], seconds: float) -> str:
    """Return the program's stdout. Raises BoxError, which names it as `what`."""
    result = await run_program(argv, env, seconds)
    if result.exit_code is None:
        raise BoxError(f"{what} took over {seconds:g} s")
    if result.exit_code:
        raise BoxError(f"{what} failed:\n{result.stdout[-2000:]}{result.stderr[-3000:]}".strip())
    return result.stdout


@cache
def find_engine(name: str) -> Engine:
    """Return the engine "docker" or "podman". Raises NotInstalled if it is missing or does not work."""
    if not (program := shutil.which(name)):
        raise NotInstalled(f"the {name} runtime needs the program {name}; install it, or use another runtime")
    try:
        probe = subprocess.run(
            [program, "info", "--format", "{{json .}}"], capture_output=True, timeout=30, check=False
        )
        info = {} if probe.returncode else decode(probe.stdout)
        # Docker's client succeeds even if its daemon does not answer.
        if info and not info.get("ServerErrors"):
            return Engine(name, program, info)
        problem = " ".join(info.get("ServerErrors", ())) or probe.stderr.decode(errors="replace").strip()
    except subprocess.TimeoutExpired:
        problem = "no answer in 30 s"
    except ValueError:
        problem = "its `info` is not JSON"
    raise NotInstalled(
        f"{name} does not work here ({problem[-500:] or 'no reason given'}); "
        "start its engine, give this user access, or use another runtime"
    )
