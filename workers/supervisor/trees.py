"""Packs a file or folder of the box into a tar archive for the worker."""

import io
import os
import stat
import tarfile
from collections.abc import Sequence
from fnmatch import fnmatchcase

MAX_ENTRIES = 50_000


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    """Match as `tar --exclude` does: against any run of whole parts of the path, below the archive's own folder."""
    parts = [".", *name.split("/")[1:]]
    runs = ("/".join(parts[start:end]) for end in range(2, len(parts) + 1) for start in range(end))
    return bool(patterns) and any(fnmatchcase(run, pattern) for run in runs for pattern in patterns)


def archive(path: str, exclude: Sequence[str], max_bytes: int) -> bytes:
    """No symlink below `path` is followed. Sockets, pipes and devices are not packed."""
    packed, count = io.BytesIO(), 0
    waiting = [(os.path.basename(path) or "root", os.path.realpath(path) if os.path.isdir(path) else path)]
    with tarfile.open(fileobj=packed, mode="w") as tar:
        while waiting and count <= MAX_ENTRIES:
            name, source = waiting.pop()
            if is_excluded(name, exclude):
                continue
            try:
                member, data, children = _read(name, source, max_bytes)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:
                member, data, children = _left_out(name), b"", []
            if member:
                tar.addfile(member, io.BytesIO(data))
                max_bytes, count = max_bytes - len(data), count + 1
            waiting += [(f"{name}/{child}", f"{source}/{child}") for child in sorted(children, reverse=True)]
    return packed.getvalue()


def _read(name: str, source: str, room: int) -> "tuple[tarfile.TarInfo | None, bytes, list[str]]":
    status, member = os.lstat(source), tarfile.TarInfo(name)
    member.mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        return member, b"", os.listdir(source)
    if stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(source)
        return member, b"", []
    if not stat.S_ISREG(status.st_mode):
        return None, b"", []
    if status.st_size > room:
        return _left_out(name), b"", []
    with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        data = file.read(status.st_size) or b""
    member.size = len(data)
    return member, data, []


def _left_out(name: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.pax_headers = tarfile.FIFOTYPE, {"comment": "left out"}
    return member
