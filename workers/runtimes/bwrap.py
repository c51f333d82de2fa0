"""The bubblewrap runtime: a box with its own root, processes and network, and the host's programs read-only."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ...configs.runtime import BwrapConfig
from ..failures import Unsupported
from .base import Needs
from .bwrap_base import HOME, SUPERVISOR_PROGRAM, base_command, find_bwrap
from .dockerfile import Dockerfile
from .mounts import SYSTEM, Mount, in_place, installation_of, is_under, masks, outermost
from .sandbox import DEFAULT_WORKDIR, SUPERVISOR_OPTIONS, Sandbox
from .supervisor_client import Refused

PATH = f"{Path(sys.executable).parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Each box gets its own empty, writable /usr/src. Tasks often work there, and a worker that runs in a container often
# keeps its own files there, which the box must not see.
_USR_SRC = Path("/usr/src")


class BwrapRuntime(Sandbox):
    config_type = BwrapConfig
    config: BwrapConfig  # pyright: ignore[reportIncompatibleVariableOverride]

    def check_host(self) -> None:
        find_bwrap()

    async def _boot(self, root: Path) -> None:
        dockerfile = Dockerfile.of(self.plan.build) if self.plan.build else Dockerfile()
        self.id, self.home = root.name, HOME
        self.workspace = self.config.workdir or self.plan.workdir or dockerfile.workdir or DEFAULT_WORKDIR
        self._env = dockerfile.environment({"PATH": PATH})
        self.config = self.config.model_copy(update={"workdir": self.workspace})
        (root / ".src").mkdir()
        command = base_command(root, self.config.network)
        command += ["--bind", str(root / ".src"), str(_USR_SRC)] if _USR_SRC.is_dir() else []
        mounts, options = _mounts_for(self.plan.needs)
        command += options
        for mask in masks(mounts, self.plan.hidden):
            command += [*(["--tmpfs"] if mask.source.is_dir() else ["--ro-bind", os.devnull]), str(mask.target)]
        await self._supervisor.open(
            [*command, os.path.realpath(sys.executable), *SUPERVISOR_OPTIONS, SUPERVISOR_PROGRAM], {}
        )
        try:
            self.workspace = await self._make_dirs("/tmp", "/var/tmp", HOME, *dockerfile.folders, self.workspace)
            for copy in dockerfile.copies:
                await self._supervisor.call("copy", *copy)
        except Refused as error:
            raise Unsupported(f"{error}; on bwrap the host's folders are read-only, so use docker or podman") from None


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
