"""Wraps the docker and podman commands: checks that one works, and calls it."""

import os
import resource
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ..failures import BoxError, NotInstalled
from ..host.cleanup import cleanup
from ..host.process import Process, Tail, within
from .proxies import PROXY_VARIABLES

OPTIONS_VARIABLE = "ROLLSTREAM_CONTAINER_OPTIONS"
LABEL = "rollstream.worker"
COMMAND_SECONDS = 120
_ENGINE_VARIABLES = ("PATH", "HOME", "DOCKER_", "CONTAINER", "XDG_")


class Engine:
    def __init__(self, name: str, program: str) -> None:
        self.name, self.program = name, program
        self._label = f"{LABEL}={cleanup().scratch.name}"
        env = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_ENGINE_VARIABLES)]
        call = shlex.join(["env", *env, program])
        cleanup().add_cleanup_script(
            name, f'ids=$({call} ps -aq --filter label={self._label}) && [ "$ids" ] && {call} rm -f $ids'
        )

    def run_options(self, image_proxies: Mapping[str, str]) -> list[str]:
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
                options += ["--env", f"{name}={image_proxies.get(name, '')}"]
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
