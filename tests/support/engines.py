"""A Docker or podman engine of one's own: its data in a scratch folder, its networks in a network namespace.

`python -m tests.support.engines docker COMMAND...` runs a command with such an engine, and then removes the engine.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .images import BASE, base_archive
from .world import ROOT, program, require, wait_for

HOST_ADDRESS = "198.51.100.1"
"""An address of the engine's namespace, which a container can reach only by its default route."""
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin:{ROOT}/.venv-compose/bin"
# It holds the namespace, and ends the daemon when its input closes, so also when the tests are killed.
HOLDER = f"""
ip link set lo up && ip address add {HOST_ADDRESS}/32 dev lo || exit
"$@" >log 2>&1 </dev/null &
echo $$
read -r _
kill $! 2>&-
wait
"""


class OwnEngine:
    """`env` has the variables that make the program `name` use this engine, and `enter` runs a command on its host."""

    def __init__(self, name):
        require(os.getuid() == 0, "root, to start an engine")
        self.name, self.image = name, BASE
        self.runtime = {"type": name, "image": BASE}
        self.compose = require(shutil.which("docker-compose", path=PATH), "docker-compose on PATH")
        self._program = require(shutil.which(name, path=PATH), f"{name} on PATH")
        # It is outside the tests' scratch folder, so that the check for leaks does not count the daemon.
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir="/tmp"))
        self.folder.chmod(0o755)
        (self.folder / "bin").mkdir()
        self.env = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}

    def __enter__(self):
        daemon = self._configure_docker() if self.name == "docker" else ["true"]
        self._holder = subprocess.Popen(
            ["setsid", "--fork", program("unshare"), "--net", "sh", "-c", HOLDER, "-", *daemon],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
            cwd=self.folder,
        )
        self._holder.wait()
        try:
            self.enter = [program("nsenter"), f"--net=/proc/{int(self._holder.stdout.readline())}/ns/net"]
            if self.name == "podman":
                self._configure_podman()
            wait_for(lambda: self.run("ps").returncode == 0, f"{self.name} to start")
            self("import", "-", BASE, input=base_archive())
        except BaseException as error:
            error.add_note((self.folder / "log").read_text()[-2000:])
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            if containers := self("ps", "--all", "--quiet").split():
                self("rm", "--force", *containers)
        self._holder.stdin.close()
        self._holder.stdout.read()
        self._holder.stdout.close()
        mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        for mount in sorted((it for it in mounts if it.startswith(f"{self.folder}/")), reverse=True):
            subprocess.run(["umount", "--lazy", mount], check=False)
        shutil.rmtree(self.folder)

    def _configure_docker(self):
        folder = self.folder
        (folder / "client/cli-plugins").mkdir(parents=True)
        (folder / "client/cli-plugins/docker-compose").symlink_to(self.compose)
        (folder / "bin/docker").symlink_to(self._program)
        self.env |= {"DOCKER_HOST": f"unix://{folder}/socket", "DOCKER_CONFIG": f"{folder}/client"}
        paths = {"data-root": "data", "exec-root": "run", "pidfile": "pid", "deprecated-key-path": "key.json"}
        settings = {key: str(folder / name) for key, name in paths.items()}
        (folder / "daemon.json").write_text(json.dumps(settings | {"hosts": [self.env["DOCKER_HOST"]], "group": "0"}))
        return [require(shutil.which("dockerd", path=PATH), "dockerd on PATH"), "--config-file", "daemon.json"]

    def _configure_podman(self):
        folders = {"root": "data", "runroot": "run", "tmpdir": "tmp", "network-config-dir": "networks"}
        options = [f"--{option}={self.folder / name}" for option, name in folders.items()]
        launcher = self.folder / "bin/podman"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*self.enter, self._program, *options])} "$@"\n')
        launcher.chmod(0o755)
        (self.folder / "bin/docker-compose").symlink_to(self.compose)

    def run(self, *args, **options):
        argv = [self.folder / "bin" / self.name, *args]
        return subprocess.run(argv, env=os.environ | self.env, capture_output=True, check=False, **options)

    def __call__(self, *args, **options):
        """Run a command of the engine, which must succeed, and return its output."""
        done = self.run(*args, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def leftovers(self):
        """The containers, volumes and networks that the engine has, other than its own networks."""
        networks = set(self("network", "ls", "--format", "{{.Name}}").split()) - {"bridge", "host", "none", "podman"}
        return [*self("ps", "--all", "--format", "{{.Names}}").split(), *self("volume", "ls", "-q").split(), *networks]


if __name__ == "__main__":
    with OwnEngine(sys.argv[1]) as engine:
        status = subprocess.run(sys.argv[2:], env=os.environ | engine.env, check=False).returncode
    sys.exit(status)
