"""Gives a bwrap box a control group of its own, which limits and measures its CPU, memory and processes."""

import asyncio
import contextlib
import os
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from ...host.cleanup import cleanup
from .chosen import Limits, Obstacles, in_bytes
from .counters import FILES

PARENT_VARIABLE = "ROLLSTREAM_CGROUP"
CONTROLLERS = {"cpu": "cpu", "memory": "memory", "processes": "pids"}
PERIOD_MICROSECONDS = 100_000
_OBSTACLE = (
    "this user can make no control group with the {} controller; run the worker as root or in a systemd user session, "
    f"name a delegated group in ${PARENT_VARIABLE}"
)
_SYSTEMD_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


def folders_of(pid: int | str, proc: Path = Path("/proc")) -> dict[str, Path]:
    """Return a process's group for each version 1 controller, and under the name "" its version 2 group."""
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in (proc / f"{pid}/cgroup").read_text().splitlines()):
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    folders = {}
    for line in (proc / "self/mountinfo").read_text().splitlines():
        (*_, root, place), (kind, *_, options) = line.split()[:5], line.partition(" - ")[2].split()
        for name in [""] if kind == "cgroup2" else options.split(",") if kind == "cgroup" else []:
            if name in paths and paths[name].is_relative_to(root):
                folders.setdefault(name, Path(place, paths[name].relative_to(root)))
    return folders


class Parents:
    """The groups in which this worker may make groups, by controller."""

    def __init__(self, own: dict[str, Path]) -> None:
        wanted = CONTROLLERS.values()
        self.version = 1 if "memory" in own else 2
        if self.version == 1:
            self.folders = {name: own[name] for name in wanted if name in own and os.access(own[name], os.W_OK)}
            return
        self.folders = {}
        parent = Path(given) if (given := os.environ.get(PARENT_VARIABLE)) else own.get("")
        with contextlib.suppress(OSError):
            offered = (parent / "cgroup.controllers").read_text().split() if parent else []
            # The kernel refuses this if the group holds processes, but only if `memory` is among the controllers.
            if parent and "memory" in offered:
                names = [name for name in wanted if name in offered]
                (parent / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))
                self.folders = dict.fromkeys(names, parent)


@cache
def _parents() -> Parents:
    parents = Parents(folders_of("self"))
    if patterns := " ".join(f"{shlex.quote(str(it))}/{cleanup().scratch.name}-*" for it in {*parents.folders.values()}):
        # A group cannot be removed until its processes, which the reaper has just killed, are gone.
        remove = 'for _ in 1 2 3 4 5 6 7 8 9 10; do [ -d "$group" ] && ! rmdir "$group" || break; sleep 0.3; done'
        cleanup().add_cleanup_script("cgroups", f"for group in {patterns}; do {remove}; done")
    return parents


def _scope_command(*properties: str) -> list[str]:
    session = [f"{name}={os.environ[name]}" for name in _SYSTEMD_VARIABLES if name in os.environ]
    run = [shutil.which("systemd-run") or "systemd-run", *(["--user"] if os.getuid() else []), "--scope", "--quiet"]
    # With Delegate, systemd does not stop the whole scope when the kernel kills one of its processes.
    options = [f"--property={it}" for it in ("Delegate=yes", *properties)]
    return ["/usr/bin/env", *session, *run, "--collect", *options, "--", "/usr/bin/env", "-i"]


@cache
def _scope_controllers() -> list[str]:
    """Return the controllers that a systemd scope gets here, as a trial scope shows them."""
    if _parents().folders or _parents().version == 1 or not shutil.which("systemd-run"):
        return []
    show = 'read -r line < /proc/self/cgroup; cat "/sys/fs/cgroup${line#0::}/cgroup.controllers"'
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [*_scope_command(), "/bin/sh", "-c", show]
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.split()
    return []


def obstacles() -> Obstacles:
    usable = _parents().folders or _scope_controllers()
    return {key: _OBSTACLE.format(name) for key, name in CONTROLLERS.items() if name not in usable}


def needs_a_scope() -> bool:
    """Whether limits go through systemd. A scope is slow to start, so a box gets one only if it has a limit."""
    return not _parents().folders


class ControlGroup:
    def __init__(self, box: str) -> None:
        self._name = f"{cleanup().scratch.name}-{box}"
        self._is_scope = False
        self._made: list[Path] = []
        self._folders: dict[str, Path] = {}

    def create(self, limits: Limits) -> list[str]:
        """Return the words to put before a command, so that it runs in the group. Raises OSError."""
        parents = _parents()
        if not parents.folders:
            self._is_scope = bool(properties := _scope_properties(limits))
            return _scope_command(*properties) if properties else []
        for controller, parent in parents.folders.items():
            if controller != "cpu" or limits.cpu:
                self._folders[controller] = folder = parent / self._name
                if folder not in self._made:
                    folder.mkdir()
                    self._made.append(folder)
        for name, value in _settings(limits, parents.version).items():
            path = self._folders[name.partition(".")[0]] / name
            if "sw" not in name or path.exists():  # A kernel may keep no account of swap.
                path.write_text(value)
        # Moving one thread, which version 1 can do, does not have to wait for a lock on all processes.
        members = "tasks" if parents.version == 1 else "cgroup.procs"
        enter = "".join(f"echo 0 > {shlex.quote(str(folder / members))} && " for folder in self._made)
        return ["/bin/sh", "-c", f'{enter}unset PWD && exec "$@"', "-"]

    def find_scope(self, pid: int) -> None:
        """If the process runs in a scope, note where systemd has put that."""
        if self._is_scope and (folder := folders_of(pid).get("")):
            self._folders = {"memory": folder, "pids": folder}

    def read(self) -> dict[str, str]:
        texts = {}
        for name in FILES[_parents().version]:
            with contextlib.suppress(KeyError, OSError):
                texts[name] = (self._folders[name.partition(".")[0]] / name).read_text()
        return texts

    async def remove(self) -> None:
        """A group that is still busy after a second is left to the reaper."""
        for _ in range(100):
            with contextlib.suppress(OSError):
                while self._made:
                    self._made[-1].rmdir()
                    self._made.pop()
                return
            await asyncio.sleep(0.01)


def _settings(limits: Limits, version: int) -> dict[str, str]:
    settings = {"pids.max": str(limits.processes)} if limits.processes else {}
    if limits.cpu:
        quota = max(1000, round(min(limits.cpu, os.cpu_count() or 1) * PERIOD_MICROSECONDS))
        settings |= {"cpu.cfs_quota_us": str(quota)} if version == 1 else {"cpu.max": f"{quota} {PERIOD_MICROSECONDS}"}
    if limits.memory and (size := str(in_bytes(limits.memory))):
        old = {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
        settings |= old if version == 1 else {"memory.max": size, "memory.swap.max": "0"}
    return settings


def _scope_properties(limits: Limits) -> list[str]:
    properties = [f"TasksMax={limits.processes}"] if limits.processes else []
    properties += [f"CPUQuota={max(1, round(limits.cpu * 100))}%"] if limits.cpu else []
    return properties + ([f"MemoryMax={in_bytes(limits.memory)}", "MemorySwapMax=0"] if limits.memory else [])
