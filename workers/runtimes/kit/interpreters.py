"""Lists the files that a Python or Node.js needs in order to run in any Linux image.

It is started through the kit's own dynamic loader, so the image's C library does not matter.
"""

import platform
import stat
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from ....schemas.encoding import decode
from ...failures import NotInstalled
from ..host_interpreters import EXEC_PATH_SCRIPT, start_script, through_loader
from . import downloads, python_packages
from .contents import FOLDER, Files, files_under
from .libraries import libraries_of, loader_of

_ASK_PYTHON = """import json, os, site, sys
print(json.dumps(["%d.%d" % sys.version_info[:2], os.path.dirname(os.__file__), site.getsitepackages()]))"""
_UNUSED = {
    "test",
    "tests",
    "idlelib",
    "tkinter",
    "turtledemo",
    "ensurepip",
    "lib2to3",
    "site-packages",
    "dist-packages",
}
_UNUSED_STARTS = ("config-", "_tkinter", "_test", "sitecustomize", "EXTERNALLY-MANAGED")


@dataclass(frozen=True)
class System:
    """Where the kit's C library comes from."""

    foreign_arch: str | None
    """The box's architecture if this host's own programs cannot run on it, and otherwise None."""
    folders: list[Path]

    @classmethod
    def for_boxes(cls, arch: str) -> "System":
        if not runs_own_programs(arch):
            return cls(arch, [downloads.system_libraries(arch)])
        mapped = (Path(region.path) for region in psutil.Process().memory_maps())
        libc = next(path for path in mapped if path.name.startswith(("libc.so", "libc-2.")))
        return cls(None, [libc.parent, *map(Path, ("/usr/local/lib", "/usr/lib64", "/usr/lib", "/lib64"))])


def runs_own_programs(arch: str) -> bool:
    library, version = platform.libc_ver()
    is_recent = library == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 33)
    return sys.platform == "linux" and is_recent and platform.machine() == {"amd64": "x86_64", "arm64": "aarch64"}[arch]


@dataclass(frozen=True)
class Interpreter:
    files: Files
    program: str
    """The script that starts it, in the box."""
    loader: str
    """The path at which programs expect the dynamic loader."""

    @classmethod
    def of(cls, path: str, home: str, system: System, agents_files: Iterable[Path]) -> "Interpreter":
        """`home` is its folder in the kit. The worker's own Python gets the packages that `agents_files` import."""
        if is_node := Path(path).resolve().name.startswith("node"):
            binary, files = _node(path, home, system)
        else:
            binary, files = _python(path, home, system, agents_files)
        if not (loader := loader_of(binary)):
            raise NotInstalled(
                f"{path} is not a dynamically linked program, so it cannot be sent to a box; use another"
            )
        # With another name, `pkill python` in the box does not match it.
        files[f"{home}/bin/program"] = binary
        own = [item for item in files.values() if isinstance(item, Path) and item.suffix not in (".py", ".pyc")]
        needed = libraries_of(own, [binary.parent.parent / "lib", *system.folders])
        files |= {f"{home}/lib/{name}": library for name, library in needed.items()}
        inside, script = f"{FOLDER}/{home}", f"{home}/bin/{Path(path).name}"
        argv = through_loader(
            loader=f"{FOLDER}/lib/{Path(loader).name}",
            libraries=[f"{inside}/lib", f"{FOLDER}/lib"],
            script=f"{FOLDER}/{script}",
            binary=f"{inside}/bin/program",
            preload=f"{inside}/exec-path.cjs" if is_node else None,
        )
        files[script] = stat.S_IFREG | 0o755, start_script(argv).encode()
        return cls(files, f"{FOLDER}/{script}", loader)


def _ask(*argv: str) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise NotInstalled(f"{argv[0]} does not run on this host ({error}); install it again") from None


def _text(text: str) -> tuple[int, bytes]:
    return stat.S_IFREG | 0o644, text.encode()


def _node(path: str, home: str, system: System) -> tuple[Path, Files]:
    binary = Path(path)
    if arch := system.foreign_arch:
        major = _ask(path, "--version").removeprefix("v").partition(".")[0]
        binary = downloads.conda_prefix(f"nodejs={major}", arch) / "bin/node"
    return binary.resolve(), {f"{home}/exec-path.cjs": _text(EXEC_PATH_SCRIPT)}


def _python(path: str, home: str, system: System, agents_files: Iterable[Path]) -> tuple[Path, Files]:
    version, library, sites = decode(_ask(path, "-I", "-c", _ASK_PYTHON))
    binary, library = Path(path), Path(library)
    if arch := system.foreign_arch:
        prefix = downloads.conda_prefix(f"python {version}.* *_cp*", arch)
        binary, library = prefix / f"bin/python{version}", prefix / f"lib/python{version}"
    files = files_under(library.resolve(), f"{home}/{library.parent.name}/{library.name}", _is_unused)
    # With this file, every build of Python looks for packages in the same folder.
    files[f"{home}/pyvenv.cfg"] = _text(f"home = {FOLDER}/{home}/bin\n")
    is_own = path == sys.executable
    packages = python_packages.imported_by(agents_files) if is_own else list(metadata.distributions(path=sites))
    files |= python_packages.files_of(packages, f"{home}/lib/python{version}/site-packages", version, arch)
    return binary.resolve(), files


def _is_unused(path: Path) -> bool:
    return path.name in _UNUSED or path.name.startswith(_UNUSED_STARTS) or ".opt-" in path.name
