"""Packs a folder into a `Tree`, so that it can be sent to workers with the run."""

import base64
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ...schemas.encoding import encode
from ...schemas.tree import Tree, unpack

MAX_BYTES = 64 * 2**20
MAX_ENTRIES = 10_000
BUILT_IMAGES = "localhost/rollstream"


def pack(folder: Path, within: Path | None = None, is_ignored: Callable[[Path], bool] = lambda _: False) -> Tree:
    """Pack a folder. Raises ValueError and OSError.

    A symlink that points outside the folder is replaced by its target, which must be inside `within`.
    """
    folder = folder.resolve()
    listed, size = [], 0
    for name, path in _walk(folder, "", folder, (within or folder).resolve(), is_ignored):
        listed.append((name, path, status := path.lstat()))
        size += status.st_size if stat.S_ISREG(status.st_mode) else 0
        if size > MAX_BYTES or len(listed) > MAX_ENTRIES:
            raise ValueError(
                f"{folder} is over the limit of 64 MiB and {MAX_ENTRIES:,} files; put large files in an image"
            )
    return {name: _entry(path, status.st_mode) for name, path, status in listed}


def _walk(
    folder: Path, prefix: str, top: Path, within: Path, is_ignored: Callable[[Path], bool]
) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        if is_ignored(path):
            continue
        name, target = prefix + path.name, Path(os.path.realpath(path))
        if not target.is_relative_to(within):
            raise ValueError(f"{path} is a link that leaves {within}; put the file itself there")
        if path.is_symlink() and (path.readlink().is_absolute() or not target.is_relative_to(top)):
            if folder.is_relative_to(target):
                raise ValueError(f"{path} is a link to a folder that holds it; remove it")
            path = target
        yield name, path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path, f"{name}/", top, within, is_ignored)


def _entry(path: Path, mode: int) -> tuple[int, str]:
    """Return a path's mode and packed content.

    The mode is reduced to what git stores, so that two clones of a repository give the same hash.
    """
    if stat.S_ISDIR(mode):
        return stat.S_IFDIR | 0o755, ""
    if stat.S_ISLNK(mode):
        return stat.S_IFLNK, _text(bytes(path.readlink()))
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path} is neither a file nor a folder; remove it")
    return file_entry(path, executable=bool(mode & 0o100))


def file_entry(path: Path, executable: bool = False) -> tuple[int, str]:
    return stat.S_IFREG | (0o755 if executable else 0o644), _text(path.read_bytes())


def text_entry(text: str) -> tuple[int, str]:
    return stat.S_IFREG | 0o644, _text(text.encode())


def _text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def digest(tree: Tree) -> str:
    """Return a hash of the unpacked content, because another zlib version may compress the same files differently."""
    listing = {
        os.fsencode(name).hex(): (mode, hashlib.sha256(data).hexdigest()) for name, (mode, data) in unpack(tree).items()
    }
    return hashlib.sha256(encode(listing)).hexdigest()


def image_name(build: Tree) -> str:
    """Name an image by a hash of its build files, so that a host builds it once and an edit gives a new image."""
    return f"{BUILT_IMAGES}:{digest(build)[:24]}"


def pack_build(path: Path) -> Tree:
    """Pack a Dockerfile, given its path or its folder. The files beside it are included only if it uses any."""
    dockerfile = path / "Dockerfile" if path.is_dir() else path
    uses_files = re.search(rb"(?im)^\s*(COPY|ADD)\s|--mount", dockerfile.read_bytes())
    return (pack(dockerfile.parent) if uses_files else {}) | {"Dockerfile": file_entry(dockerfile)}
