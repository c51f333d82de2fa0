"""Converts between entries and tar archives. An archive that came from a box is not trusted."""

import asyncio
import io
import os
import stat
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from typing import IO, Self

from ..failures import BoxError
from ..host.cleanup import cleanup
from ..supervisor.files import LEFT_OUT, Entries
from ..supervisor.trees import MAX_ENTRIES, is_excluded

MAX_SPOOLED_BYTES = 2**30


class Spool:
    """Holds an archive in a temporary file, for a program that sends all of a folder however little is wanted."""

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(dir=cleanup().scratch)
        self._size = 0
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def is_empty(self) -> bool:
        return not self._size

    def add(self, data: bytes) -> None:
        self._size += len(data)
        if self._size <= MAX_SPOOLED_BYTES and not self._file.closed:
            self._file.write(data)

    async def read(self, name: str, exclude: Sequence[str], max_bytes: int) -> Entries:
        """`name` is that of the file or folder in the archive."""
        if self.is_empty or self._size > MAX_SPOOLED_BYTES:
            return {} if self.is_empty else {name: (LEFT_OUT, b"")}
        self._file.seek(0)
        return await asyncio.to_thread(read_archive, self._file, exclude, max_bytes)


def add_entry(tar: tarfile.TarFile, name: str, mode: int, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.mode = stat.S_IMODE(mode)
    if stat.S_ISDIR(mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(data)
    else:
        member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def read_archive(archive: IO[bytes], exclude: Sequence[str] = (), max_bytes: int = sys.maxsize) -> Entries:
    """Return the archive's files, folders and symlinks, as `Runtime.read_tree` does. Raises BoxError."""
    entries: Entries = {}
    try:
        with tarfile.open(fileobj=archive, mode="r|") as members:
            for member in members:
                parts = [part for part in member.name.split("/") if part not in ("", ".")]
                if not parts or ".." in parts or is_excluded(name := "/".join(parts), exclude):
                    continue
                if len(entries) >= MAX_ENTRIES:
                    return entries | {name: (LEFT_OUT, b"")}
                mode = member.mode & 0o777
                if member.isdir():
                    entries[name] = stat.S_IFDIR | mode, b""
                elif member.issym():
                    entries[name] = stat.S_IFLNK, os.fsencode(member.linkname)
                elif member.isfifo() and member.pax_headers.get("comment") == "left out":
                    entries[name] = LEFT_OUT, b""
                elif member.islnk() or member.isfile():
                    linked = (
                        entries.get(member.linkname.removeprefix("./").lstrip("/"), (LEFT_OUT, b""))
                        if member.islnk()
                        else None
                    )
                    if (size := len(linked[1]) if linked else member.size) > max_bytes:
                        entries[name] = LEFT_OUT, b""
                        continue
                    max_bytes -= size
                    content = None if linked else members.extractfile(member)
                    entries[name] = linked or (stat.S_IFREG | mode, content.read() if content else b"")
    except tarfile.TarError as error:
        raise BoxError(f"the box sent a broken archive: {error}") from None
    return entries
