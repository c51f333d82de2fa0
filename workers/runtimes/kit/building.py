"""Makes the kit that gives a remote box what its agent needs of the worker's host."""

import asyncio
import os
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ...failures import NotInstalled
from ...supervisor.files import Entries
from ..base import Needs
from ..mounts import in_place, masks, outermost, venv_of
from ..supervised import SUPERVISOR
from .contents import FOLDER, Files, Kit, code_path, digest_of, files_under, mode_of, size_of, symlink

MAX_BYTES = 4 * 2**30
MAX_MOUNTED_FILES = 50_000
SMALL_BYTES = 2**20
"""Mounts up to this size are written into each box, so that an edit of an agent's script needs no new kit."""

_building = threading.Lock()


class _Mounted(NamedTuple):
    """It tells whether a mount has changed since a kit was made."""

    name: str
    item: Path | tuple[int, bytes]
    version: tuple[int, int, int] | None


async def kit_for(needs: Needs, hidden: Sequence[str], arch: str) -> Kit:
    def build() -> Kit:
        mounts = outermost(in_place(needs.mounts))
        secrets = {mask.source for mask in masks(mounts, hidden)}
        listed: Files = {}
        for source, target in mounts:
            listed |= files_under(source, str(target), secrets.__contains__, MAX_MOUNTED_FILES)
        mounted = tuple(_Mounted(name, item, _version(item)) for name, item in sorted(listed.items()))
        with _building:
            return _build(needs, tuple(mount.target for mount in mounts), mounted, arch)

    try:
        return await asyncio.to_thread(build)
    except OSError as error:
        raise NotInstalled(f"cannot read the agent's files in order to send them to its box: {error}") from None


def _version(item: Path | tuple[int, bytes]) -> tuple[int, int, int] | None:
    status = item.stat() if isinstance(item, Path) else None
    return status and (status.st_size, status.st_mtime_ns, status.st_mode)


@lru_cache(maxsize=16)
def _build(needs: Needs, targets: tuple[Path, ...], mounted: tuple[_Mounted, ...], arch: str) -> Kit:
    # These import the extra's libraries.
    from . import downloads
    from .interpreters import Interpreter, System
    from .libraries import LOADED_LATER, libraries_of

    other_names = [path for path in needs.interpreters if _is_own_python(Path(path))]
    others = [path for path in needs.interpreters if path not in other_names]
    system, paths = System.for_boxes(arch), list(dict.fromkeys([sys.executable, *others]))
    # An interpreter brings the packages of its virtual environment itself.
    venvs = {venv.resolve() / "lib" for venv in map(venv_of, paths) if venv}
    files: Files = {}
    for folder in (Path(path).resolve() for path in dict.fromkeys([SUPERVISOR, *needs.code])):
        is_reinstalled = system.foreign_arch and (folder / "package-lock.json").exists()
        source = downloads.npm_folder(folder, arch) if is_reinstalled else folder
        files |= files_under(source, code_path(folder).removeprefix(f"{FOLDER}/"), venvs.__contains__)
    agents_files = [it.item for it in mounted if isinstance(it.item, Path)]
    interpreters = [Interpreter.of(path, str(number), system, agents_files) for number, path in enumerate(paths)]
    loader = interpreters[0].loader
    code = [item for item in files.values() if isinstance(item, Path)]
    shared = libraries_of(code, system.folders, also=[Path(loader).name, *LOADED_LATER])
    files |= {f"lib/{name}": library for name, library in shared.items()}
    for interpreter in interpreters:
        files |= interpreter.files
    mounts = _place_mounts(targets, {it.name: it.item for it in mounted}, files)
    if size_of(files) > MAX_BYTES:
        raise NotInstalled(
            "the agent and its mounts are over the 4 GiB that a box is sent; put large files in the image"
        )
    # An agent's own binary starts through the loader at its usual path. That looks in the folder it was built for.
    libraries = "/lib64" if system.foreign_arch else str(system.folders[0])
    links = {libraries: f"{FOLDER}/lib", loader: f"{FOLDER}/lib/{Path(loader).name}"}
    programs = {path: interpreter.program for path, interpreter in zip(paths, interpreters, strict=True)}
    return Kit(files, digest_of(files), programs | dict.fromkeys(other_names, programs[sys.executable]), links, mounts)


def _is_own_python(path: Path) -> bool:
    """An environment has its Python under several names, such as `python` and `python3`."""
    return path.parent == Path(sys.executable).parent and path.samefile(sys.executable)


def _place_mounts(targets: Sequence[Path], mounted: Files, kit: Files) -> dict[str, Entries]:
    """Return what each box is written. Large mounts are added to `kit`, and the box gets symlinks to them."""
    if size_of(mounted) > SMALL_BYTES:
        kit |= {f"mounts{name}": item for name, item in mounted.items()}
        mounted = {str(target): symlink(f"{FOLDER}/mounts{target}") for target in targets}
    by_folder: dict[str, Entries] = {}
    for target in targets:
        entries = by_folder.setdefault(str(target.parent), {})
        for name, item in mounted.items():
            if Path(name).is_relative_to(target):
                entry = (mode_of(item), item.read_bytes()) if isinstance(item, Path) else item
                entries[os.path.relpath(name, target.parent)] = entry
    return by_folder
