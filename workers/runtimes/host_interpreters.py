"""Runs the host's Python and Node inside any Linux image.

They are started through the host's dynamic loader, so the image's own C library does not matter.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from ..supervisor import files
from .mounts import Mount, installation_of, venv_of

# In a container, the host's files are mounted under HOST, and the scripts that start the interpreters under LAUNCHERS.
HOST = "/.rollstream/host"
LAUNCHERS = "/.rollstream/kit"
# When started through the loader, Node takes the loader for its own executable and would run that for child processes.
# This preloaded script corrects the path.
EXEC_PATH_SCRIPT = "process.execPath = process.argv0;\n"


@cache
def _loader_paths() -> tuple[Path, str]:
    """Return the real path of the host's dynamic loader, and the path by which executables refer to it.

    The real path is in the folder of the system's libraries.
    """
    loader = re.search(r"/\S*/ld-[^/\s]+$", Path("/proc/self/maps").read_text(), re.M)
    with Path(sys.executable).open("rb") as binary:
        named = re.search(rb"/[\w/-]*/ld-[\w.-]+(?=\0)", binary.read(2**16))
    assert loader
    return Path(loader[0]), named[0].decode() if named else loader[0]


def host_path(path: str | Path) -> str:
    """Return where a host path is mounted in a container.

    It is under HOST, so that it hides none of the image's files and every user can reach it.
    """
    return HOST + os.path.realpath(path)


def through_loader(loader: str, libraries: Sequence[str], script: str, binary: str, preload: str | None) -> list[str]:
    """Return the argv that runs `binary` with only those folders of libraries, under the name of its start script.

    For Node, `preload` is the path of a file that holds EXEC_PATH_SCRIPT.
    """
    options = ["--inhibit-cache", "--library-path", ":".join(libraries), "--argv0", script]
    return [loader, *options, binary, *(["--require", preload] if preload else [])]


def start_script(argv: Sequence[str]) -> str:
    return f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'


class HostInterpreters:
    def __init__(self, interpreters: Iterable[str]) -> None:
        self._interpreters = list(dict.fromkeys(interpreters))

    def mounts(self) -> list[Mount]:
        paths = [_loader_paths()[0].parent]
        paths += [path for interpreter in self._interpreters for path in installation_of(interpreter)]
        return [Mount(path.resolve(), Path(host_path(path))) for path in paths]

    def missing_links(self) -> dict[str, str]:
        """Return symlinks (path to target) that let an agent's own binaries run in an image without glibc."""
        loader, named = _loader_paths()
        return {named: host_path(loader), str(loader.parent): host_path(loader.parent)}

    def program(self, interpreter: str) -> str:
        """Return the path, in the container, of the script that starts the interpreter."""
        return f"{LAUNCHERS}/{self._interpreters.index(interpreter)}/bin/{Path(interpreter).name}"

    def argv(self, interpreter: str) -> list[str]:
        loader, binary = _loader_paths()[0], Path(os.path.realpath(interpreter))
        libraries = [host_path(binary.parent.parent / "lib"), host_path(loader.parent)]
        preload = f"{LAUNCHERS}/exec-path.cjs" if binary.name.startswith("node") else None
        return through_loader(host_path(loader), libraries, self.program(interpreter), host_path(binary), preload)

    def write(self, folder: Path) -> None:
        """Write a start script for each interpreter into `folder`.

        Each gets a pyvenv.cfg, so that Python treats the script's location as a virtual environment.
        """
        texts = {"exec-path.cjs": EXEC_PATH_SCRIPT}
        for number, interpreter in enumerate(self._interpreters):
            script = self.program(interpreter).removeprefix(LAUNCHERS)
            texts[script] = start_script(self.argv(interpreter))
            home, venv = host_path(Path(os.path.realpath(interpreter)).parent), venv_of(interpreter)
            texts[f"{number}/pyvenv.cfg"] = f"home = {home}\ninclude-system-site-packages = {str(not venv).lower()}\n"
        files.write(str(folder), files.text_entries(texts))
        for number, interpreter in enumerate(self._interpreters):
            if venv := venv_of(interpreter):
                (folder / str(number) / "lib").symlink_to(host_path(venv / "lib"))
        for path in (folder, *folder.glob("*/"), *folder.glob("*/bin")):
            path.chmod(0o755)
