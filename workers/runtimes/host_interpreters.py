"""Runs the host's Python and Node in any Linux image, whatever C library it has, by the host's own loader."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..supervisor import files
from .mounts import Mount, installation_of, venv_of

HOST = "/.rollstream/host"
KIT = "/.rollstream/kit"
# Under a loader, Node takes that for its own program, and would start it for its children.
_EXEC_PATH = "process.execPath = process.argv0;\n"


@cache
def _c_library() -> tuple[Path, str]:
    """Our loader, which lies among the system's libraries, and the path by which programs name it."""
    loader = re.search(r"/\S*/ld-[^/\s]+$", Path("/proc/self/maps").read_text(), re.M)
    with Path(sys.executable).open("rb") as binary:
        named = re.search(rb"/[\w/-]*/ld-[\w.-]+(?=\0)", binary.read(2**16))
    assert loader
    return Path(loader[0]), named[0].decode() if named else loader[0]


def host_path(path: str | Path) -> str:
    """Under a folder of ours, so that it shadows nothing of the image, and any user can reach it."""
    return HOST + os.path.realpath(path)


class HostInterpreters:
    def __init__(self, interpreters: Iterable[str]) -> None:
        self._interpreters = list(dict.fromkeys(interpreters))

    def mounts(self) -> list[Mount]:
        paths = [_c_library()[0].parent]
        paths += [path for interpreter in self._interpreters for path in installation_of(interpreter)]
        return [Mount(path.resolve(), Path(host_path(path))) for path in paths]

    def missing_links(self) -> dict[str, str]:
        """For agents' own binaries, in an image that has no glibc."""
        loader, named = _c_library()
        return {named: host_path(loader), str(loader.parent): host_path(loader.parent)}

    def program(self, interpreter: str) -> str:
        return f"{KIT}/{self._interpreters.index(interpreter)}/bin/{Path(interpreter).name}"

    def argv(self, interpreter: str) -> list[str]:
        loader, binary = _c_library()[0], Path(os.path.realpath(interpreter))
        libraries = f"{host_path(binary.parent.parent / 'lib')}:{host_path(loader.parent)}"
        options = ["--inhibit-cache", "--library-path", libraries, "--argv0", self.program(interpreter)]
        preload = ["--require", f"{KIT}/exec-path.cjs"] if binary.name.startswith("node") else []
        return [host_path(loader), *options, host_path(binary), *preload]

    def write(self, folder: Path) -> None:
        """For each interpreter a script that starts it. Python takes the script's folder for a virtual environment."""
        texts = {"exec-path.cjs": _EXEC_PATH}
        for number, interpreter in enumerate(self._interpreters):
            script = self.program(interpreter).removeprefix(KIT)
            texts[script] = f'#!/bin/sh\nexec {shlex.join(self.argv(interpreter))} "$@"\n'
            home, venv = host_path(Path(os.path.realpath(interpreter)).parent), venv_of(interpreter)
            texts[f"{number}/pyvenv.cfg"] = f"home = {home}\ninclude-system-site-packages = {str(not venv).lower()}\n"
        files.write(str(folder), files.text_entries(texts))
        for number, interpreter in enumerate(self._interpreters):
            if venv := venv_of(interpreter):
                (folder / str(number) / "lib").symlink_to(host_path(venv / "lib"))
        for path in (folder, *folder.glob("*/"), *folder.glob("*/bin")):
            path.chmod(0o755)
