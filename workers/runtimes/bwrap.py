"""The bubblewrap runtime: a box with its own root, processes and network, and the host's programs read-only."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ...configs.runtime import BwrapConfig
from ...pipeline.tasks.dockerfile import Dockerfile
from ..failures import Unsupported
from .base import Needs
from .bwrap_base import HOME, SUPERVISOR_PROGRAM, base_command, find_bwrap, tmpfs
from .limits import bwrap as bwrap_limits
from .limits import disk_image
from .limits.cgroups import ControlGroup
from .limits.chosen import DEFAULT_SHARED_MEMORY, Obstacles, in_bytes
from .mounts import SYSTEM, Mount, in_place, installation_of, is_under, masks, outermost
from .sandbox import Sandbox
from .supervised import DEFAULT_WORKDIR, SUPERVISOR_OPTIONS
from .supervisor_client import Refused

PATH = f"{Path(sys.executable).parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each box gets its own empty, writable /usr/src. Tasks often work there, and a worker that runs in a container often
# keeps its own files there, which the box must not see.
_USR_SRC = Path("/usr/src")


class BwrapRuntime(Sandbox):
    config_type = BwrapConfig
    config: BwrapConfig  # pyright: ignore[reportIncompatibleVariableOverride]
    _group: ControlGroup | None = None

    def check_host(self) -> None:
        find_bwrap()
        bwrap_limits.choose(self.config, self.plan)

    def obstacles(self) -> Obstacles:
        return bwrap_limits.obstacles()

    async def set_network(self, connected: bool) -> None:
        """Only the config gives this box a network, since that is the host's own, with its loopback interface."""

    async def _boot(self, root: Path) -> None:
        dockerfile = Dockerfile.of(self.plan.build) if self.plan.build else Dockerfile()
        if dockerfile.refusals:
            raise Unsupported(dockerfile.refusals[0])
        self.id, self.home, self._limits = root.name, HOME, bwrap_limits.choose(self.config, self.plan)
        self.workspace = self.config.workdir or self.plan.workdir or dockerfile.workdir or DEFAULT_WORKDIR
        self._env = dockerfile.environment({"PATH": PATH})
        self.config = self.config.model_copy(update={"workdir": self.workspace, **self._limits.recorded()})
        self._group = ControlGroup(self.id)
        command = [*self._group.create(self._limits), *self._bwrap_command(root)]
        command += tmpfs("/dev/shm", in_bytes(self._limits.shared_memory or DEFAULT_SHARED_MEMORY))
        command += ["--remount-ro", "/dev"]
        mounts, options = _mounts_for(self.plan.needs)
        command += options
        for mask in masks(mounts, self.plan.hidden):
            command += (
                tmpfs(str(mask.target), 4096) if mask.source.is_dir() else ["--ro-bind", os.devnull, str(mask.target)]
            )
        await self._supervisor.open(
            [*command, os.path.realpath(sys.executable), *SUPERVISOR_OPTIONS, SUPERVISOR_PROGRAM], {}
        )
        try:
            self.workspace = await self._make_dirs("/tmp", "/var/tmp", HOME, *dockerfile.folders, self.workspace)
            for copy in dockerfile.copies:
                await self._supervisor.call("copy", *copy)
        except Refused as error:
            raise Unsupported(f"{error}; on bwrap the host's folders are read-only, so use docker or podman") from None
        self._group.find_scope(self._supervisor.launcher_pid)

    def _bwrap_command(self, folder: Path) -> list[str]:
        """Return the command as far as the box's writable root: a folder, a disk image, or else memory."""
        size, before, root = self._limits.disk_bytes, [], folder
        if size and not disk_image.can_mount():
            command = base_command(tmpfs("/", size), self.config.network)
            return command + (tmpfs(str(_USR_SRC), size) if _USR_SRC.is_dir() else [])
        if size:
            before, root = disk_image.mount_command(folder, size), folder / "root"
        else:
            (root / ".src").mkdir()
        command = [*before, *base_command(["--bind", str(root), "/"], self.config.network)]
        return command + (["--bind", str(root / ".src"), str(_USR_SRC)] if _USR_SRC.is_dir() else [])

    async def _read_control_group(self) -> dict[str, str]:
        return self._group.read() if self._group else {}

    async def _after_close(self, exited_cleanly: bool) -> None:
        if self._group:
            await self._group.remove()


@cache
def _mounts_for(needs: Needs) -> tuple[list[Mount], list[str]]:
    """Return every host folder that the box sees, and the bwrap options for those that `base_command` omits."""
    interpreters = [sys.executable, *needs.interpreters]
    installed = [str(path) for interpreter in interpreters for path in installation_of(interpreter)]
    system = [Mount(path, path) for path in SYSTEM]
    mounts = outermost(
        mount for mount in in_place([*installed, *needs.code, *needs.mounts]) if not _is_system(mount.target)
    )
    options = [word for source, target in mounts for word in ("--ro-bind", str(source), str(target))]
    for link in {link for interpreter in interpreters for link in _links_to(interpreter)}:
        if not _is_system(link) and not is_under(link, (mount.target for mount in mounts)):
            options += ["--symlink", str(link.resolve()), str(link)]
    return [*system, *mounts], options


def _is_system(path: Path) -> bool:
    return is_under(path, SYSTEM) and not path.is_relative_to(_USR_SRC)


def _links_to(interpreter: str) -> Iterator[Path]:
    """Yield each path on the way from `interpreter` to its real file that the box needs as a symlink."""
    path = Path(interpreter)
    while path.is_symlink():
        yield path
        path = Path(os.path.normpath(path.parent / path.readlink()))
    # The last path is not a symlink itself, but one of its parent folders may be.
    if path != path.resolve():
        yield path
