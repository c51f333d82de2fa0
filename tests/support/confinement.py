"""Runs a command under caps of the test's own, or as a user who is not root. Neither changes anything of the host's."""

import contextlib
import os
import shlex
import sys
import tempfile
import uuid
from pathlib import Path

from .world import ROOT, program, require, wait_for

USER = 54321


def in_own_mounts(lines):
    """The words to put before a command, so that these lines of shell first run in a mount namespace of its own."""
    require(os.getuid() == 0, "root, to mount")
    return [program("unshare"), "--mount", "sh", "-ec", "\n".join([*lines, 'exec "$@"']), "-"]


@contextlib.contextmanager
def caps(disk_mb, memory_mb, processes):
    """Gives the words to put before a command, so that it has a small TMPDIR, and child control groups of ours."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    require("memory" in own and os.getuid() == 0, "root and cgroups v1, to make child groups")
    settings = {"memory": ("memory.limit_in_bytes", memory_mb * 2**20), "pids": ("pids.max", processes)}
    groups = {name: Path(f"/sys/fs/cgroup/{name}{own[name]}", f"test-{uuid.uuid4().hex}") for name in settings}
    with tempfile.TemporaryDirectory(prefix="d") as folder:
        for name, group in groups.items():
            group.mkdir()
            (group / settings[name][0]).write_text(str(settings[name][1]))
        try:
            lines = [f"mount -t tmpfs -o size={disk_mb}m small {folder}", f"export TMPDIR={folder}"]
            yield in_own_mounts([*lines, *(f"echo $$ > {group}/cgroup.procs" for group in groups.values())])
        finally:
            for group in groups.values():
                # It fails if a process or a box's group is left, so this is also a check for leaks.
                wait_for(lambda group=group: _removes(group), f"{group} to be empty")


def _removes(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()


@contextlib.contextmanager
def as_a_user(project, groups=(), lines=()):
    """Gives the words to put before a command, so that it runs as a user who owns the project and a new HOME.

    Our Python and the project may be in folders that only root can enter. For the command, each such folder is
    replaced by one that holds only them.
    """
    with tempfile.TemporaryDirectory(prefix="user-", dir="/tmp") as name:
        home = Path(name)
        accounts = {"passwd": f"user:x:{USER}:{USER}::{home}:/bin/sh\n", "group": f"user:x:{USER}:\n"}
        for file, line in accounts.items():
            (home / file).write_text(Path("/etc", file).read_text() + line)
        (home / "subids").write_text("user:200000:65536\n")
        script = [f"mount --bind {home}/{file} /etc/{file}" for file in accounts]
        script += [f"[ ! -e /etc/{file} ] || mount --bind {home}/subids /etc/{file}" for file in ("subuid", "subgid")]
        needed = [Path(sys.base_prefix), ROOT.resolve(), project.path]
        closed = {next((it for it in path.parents[::-1] if not it.stat().st_mode & 1), None) for path in needed} - {
            None
        }
        for number, path in enumerate(needed):
            script += [f"mkdir {home}/{number}", f"mount --bind {shlex.quote(str(path))} {home}/{number}"]
        script += [f"mount -t tmpfs -o mode=755 open {folder}" for folder in closed]
        for number, path in enumerate(map(shlex.quote, map(str, needed))):
            script += [f"mkdir -p {path}", f"mount --move {home}/{number} {path}"]
        script += [f"mkdir {home}/run", f"chown -R {USER}:{USER} {home} {project.path}", f"cd {project.path}", *lines]
        script += [
            f"export HOME={home} TMPDIR={home} XDG_RUNTIME_DIR={home}/run",
            "unset ROLLSTREAM_CACHE XDG_CACHE_HOME",
        ]
        membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        yield [*in_own_mounts(script), program("setpriv"), f"--reuid={USER}", f"--regid={USER}", membership]
