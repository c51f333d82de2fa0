"""The files of a kit, and the archive that carries them."""

import asyncio
import hashlib
import math
import os
import stat
import tarfile
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ...host.cleanup import cleanup
from ...supervisor.files import Entries
from ..archives import add_entry

MOUNT = "/.rollstream"
FOLDER = f"{MOUNT}/kit"

Files = dict[str, Path | tuple[int, bytes]]
"""By its path in the kit, each entry's file on this host, or else its mode and data as in `Entries`."""


def code_path(path: str | Path) -> str:
    """Return where a folder of `Needs.code`, or a file in it, lies in a box."""
    return f"{FOLDER}/code{os.path.realpath(path)}"


def symlink(target: str) -> tuple[int, bytes]:
    return stat.S_IFLNK, os.fsencode(target)


def files_under(
    source: Path, name: str, is_left_out: Callable[[Path], bool] = lambda _: False, most: float = math.inf
) -> Files:
    """List a file or a folder. A symlink in it stays one, as in a mounted folder. Raises OSError."""
    found: Files = {}
    waiting = [(source, name)]
    while waiting:
        if len(found) + len(waiting) > most:
            raise OSError(f"{source} has over {most:,} files; mount less, or put them in the image")
        path, name = waiting.pop()
        if stat.S_ISLNK(mode := path.lstat().st_mode):
            found[name] = symlink(str(path.readlink()))
        elif stat.S_ISDIR(mode):
            found[name] = stat.S_IFDIR | 0o755, b""
            waiting += [(inner, f"{name}/{inner.name}") for inner in path.iterdir() if not is_left_out(inner)]
        elif stat.S_ISREG(mode):
            found[name] = path
    return found


def mode_of(path: Path) -> int:
    """Any user of the box may read a file, whoever could on this host."""
    return stat.S_IFREG | (0o755 if path.stat().st_mode & 0o100 else 0o644)


def size_of(files: Files) -> int:
    return sum(item.stat().st_size for item in files.values() if isinstance(item, Path))


def digest_of(files: Files) -> str:
    """Compiled Python files are left out, since they come and go, and follow from their sources."""
    digest = hashlib.sha256()
    for name, item in sorted(files.items()):
        if "/__pycache__" not in name:
            if isinstance(item, Path):
                with item.open("rb") as file:
                    item = mode_of(item), hashlib.file_digest(file, "sha256").digest()
            digest.update(repr((name, item)).encode())
    return digest.hexdigest()[:24]


@dataclass
class Kit:
    files: Files
    digest: str
    programs: dict[str, str]
    """For each of the host's interpreters, the path of the script that starts it in a box."""
    links: dict[str, str]
    """Symlinks (path to target) that let an agent's own binaries run in an image without glibc."""
    mounts: dict[str, Entries]
    """By folder, what to write into each box so that it has the paths of `Needs.mounts`."""
    _packing: threading.Lock = field(default_factory=threading.Lock)

    async def archive(self) -> Path:
        """Return the kit as a gzipped tar file, which is made at the first call."""
        path = cleanup().scratch / f"kit-{self.digest}.tar.gz"
        return path if path.exists() else await asyncio.to_thread(self._pack, path)

    def _pack(self, path: Path) -> Path:
        with self._packing:
            if not path.exists():
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                    self._write(draft.name)
                Path(draft.name).rename(path)
        return path

    def _write(self, path: str) -> None:
        parents = {str(parent) for name in self.files for parent in PurePosixPath(name).parents}
        files: Files = dict.fromkeys(parents, (stat.S_IFDIR | 0o755, b"")) | self.files
        with tarfile.open(path, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
            for name, item in sorted(files.items()):
                if not isinstance(item, Path):
                    add_entry(tar, name, *item)
                    continue
                member, status = tarfile.TarInfo(name), item.stat()
                # Python uses a compiled file only if its source has kept its time.
                member.mode, member.size, member.mtime = mode_of(item), status.st_size, int(status.st_mtime)
                with item.open("rb") as file:
                    tar.addfile(member, file)
