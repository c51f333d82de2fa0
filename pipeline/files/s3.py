"""A folder in an S3 bucket: the objects under one prefix. Conditional writes take the place of a lock."""

import contextlib
import io
import itertools
import mmap
import re
import secrets
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from ...configs.errors import UsageError
from ...configs.git_url import without_secrets
from .base import Changed, File, Files, FolderBusy
from .s3_client import REQUEST_SECONDS, StoreRefused, connect, explaining

RANGE_BYTES = 8 * 2**20
READS_AT_ONCE = 8
IN_MEMORY_BYTES = 32 * 2**20
ONE_REQUEST_BYTES = 4 * 2**30
"""S3 takes at most 5 GB in one request. A larger file is sent in parts, for which the library takes no condition."""
SLOWEST_BYTES_A_SECOND = 200_000
RENEW_SECONDS, LOCK_SECONDS = 3, 8
# One slash is enough, because pathlib turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"s3://?([\w.-]+)(?:/(.*))?", re.IGNORECASE | re.DOTALL)


class S3Files(Files):
    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        self._path = [part for part in ((parts and parts[2]) or "").split("/") if part]
        if not parts or {".", ".."} & {*self._path} or not url.isprintable():
            raise UsageError(f"{without_secrets(url)} is not of the form s3://BUCKET/PATH")
        self._bucket = parts[1]
        self.location = "/".join([f"s3://{self._bucket}", *self._path])
        self._store = connect(self._bucket)

    @property
    def name(self) -> str:
        return self._path[-1] if self._path else self._bucket

    @property
    def home(self) -> str:
        return str(self)

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self}/{name}")

    def sibling(self, name: str) -> Self:
        return type(self)(f"{str(self).rpartition('/')[0]}/{name}")

    def exists(self) -> bool:
        return any(not _is_lock(file) for file in self._walk())

    def prepare(self) -> None:
        """Try each kind of request that a run needs. Listing is first, since some servers make a bucket on a write."""
        self.exists()
        self.write(probe := f".check-{secrets.token_hex(8)}", [b"1"], None)
        try:
            for stale in (None, File(probe, 1, '"0"', 0)):
                with contextlib.suppress(Changed):
                    self.write(probe, [b"2"], stale)
                    raise StoreRefused(f"{self} ignores conditional writes, so results could be overwritten there")
            self.read(probe)
        finally:
            self.delete([probe])

    def find(self, name: str) -> File | None:
        with contextlib.suppress(FileNotFoundError), self._explaining(name):
            found = self._store.get(self._key(name), options={"head": True})
            return replace(self._file(found.meta), labels=dict(found.attributes))

    def files_in(self, folder: str, after: str = "") -> list[File]:
        return sorted(self._walk(folder, after))

    def folders_with(self, names: Sequence[str], depth: int) -> list[str]:
        with self._explaining(""):
            listed = self._store.list_with_delimiter(self._key("") or None)
        if any(self._file(it).name in names for it in listed["objects"]):
            return [""]
        inner = [prefix.rpartition("/")[2] for prefix in listed["common_prefixes"]] if depth else []
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            found = threads.map(lambda name: (self / name).folders_with(names, depth - 1), inner)
            return [f"{name}/{it}".rstrip("/") for name, within in zip(inner, found, strict=True) for it in within]

    def open(self, file: File) -> BinaryIO:
        return io.BufferedReader(_Ranges(self, file), 2**16)

    def read(self, name: str) -> bytes:
        with self._explaining(name):
            return bytes(self._store.get(self._key(name)).bytes())

    def read_range(self, file: File, start: int, end: int) -> bytes:
        options: Any = {"range": (start, end), "if_match": file.version}
        try:
            with self._explaining(file.name):
                return bytes(self._store.get(self._key(file.name), options=options).bytes()) if end > start else b""
        except FileNotFoundError:
            raise Changed(f"{self}/{file.name} has just been removed") from None

    def read_each(self, files: Iterable[File]) -> Iterator[tuple[File, BinaryIO]]:
        waiting, reading = iter(files), deque[tuple[File, Future[bytes]]]()
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            while True:
                for file in itertools.islice(waiting, READS_AT_ONCE - len(reading)):
                    reading.append((file, threads.submit(self.read_range, file, 0, file.size)))
                if not reading:
                    return
                file, data = reading.popleft()
                yield file, io.BytesIO(data.result())

    def write(self, name: str, pieces: Iterable[bytes], replacing: File | None, labels: Mapping[str, str] = {}) -> bool:
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as spool:
            for piece in pieces:
                spool.write(piece)
            size = spool.tell()
            spool.seek(0)
            if size <= IN_MEMORY_BYTES:
                self._put(name, spool.read(), replacing, labels)
            elif size <= ONE_REQUEST_BYTES:
                self._put(name, memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)), replacing, labels)
            else:
                with self._explaining(name):
                    parts = iter(lambda: spool.read(IN_MEMORY_BYTES), b"")
                    sizes: Any = {"chunk_size": max(IN_MEMORY_BYTES, size // 9000), "max_concurrency": 4}
                    connect(self._bucket, 3600).put(self._key(name), parts, attributes=dict(labels), **sizes)
        return size <= ONE_REQUEST_BYTES

    def create(self, name: str, data: bytes) -> File:
        return self._put(name, data, None)

    def _put(self, name: str, data: bytes | memoryview, replacing: File | None, labels: Mapping[str, str] = {}) -> File:
        store = connect(self._bucket, REQUEST_SECONDS * (1 + len(data) // (REQUEST_SECONDS * SLOWEST_BYTES_A_SECOND)))
        mode: Any = {"e_tag": replacing.version} if replacing else "create"
        token = secrets.token_hex(8)
        try:
            with self._explaining(name):
                written = store.put(self._key(name), data, mode=mode, attributes={**labels, "write": token})
        except Changed:
            # If the store's answer was lost, the library has sent the request again, and met this very write.
            if (found := self.find(name)) and found.labels.get("write") == token:
                return found
            raise
        return File(name, len(data), written["e_tag"] or "", time.time())

    def delete(self, names: Sequence[str]) -> None:
        if names:
            with self._explaining(names[0]):
                self._store.delete([self._key(name) for name in names])

    def writing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """The holder keeps rewriting an object. One that stays the same for LOCK_SECONDS was left by a dead process."""
        name, holder, released = f".{name}.lock", secrets.token_hex(8), threading.Event()
        busy = FolderBusy(f"another rollstream is using {self}; wait for it, or stop it")
        left, deadline = self.find(name), time.monotonic() + LOCK_SECONDS
        while left and time.monotonic() < deadline:
            time.sleep(0.5)
            if (now := self.find(name)) and now.version != left.version:
                raise busy
            left = now

        def find_own() -> File | None:
            file = self.find(name)
            return file if file and file.labels.get("holder") == holder else None

        def renew() -> None:
            while not released.wait(RENEW_SECONDS):
                with contextlib.suppress(OSError, UsageError):
                    self._put(name, secrets.token_bytes(16), find_own(), {"holder": holder})

        try:
            self._put(name, secrets.token_bytes(16), left, {"holder": holder})
        except Changed:
            raise busy from None
        (renewing := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            with contextlib.suppress(OSError, UsageError):
                self.delete([name] if find_own() else [])

    def rename(self, name: str) -> None:
        """Nothing is deleted until all is copied, and nothing at all if a file has changed by then."""
        target = self.sibling(name)

        def copy(file: File) -> None:
            if file.size <= ONE_REQUEST_BYTES:
                with self._explaining(file.name):
                    connect(self._bucket, 3600).copy(self._key(file.name), target._key(file.name))
            else:
                with self.open(file) as content:
                    labels = (self.find(file.name) or file).labels
                    target.write(file.name, iter(lambda: content.read(RANGE_BYTES), b""), None, labels)

        files = [file for file in self._walk() if not _is_lock(file)]
        with ThreadPoolExecutor(READS_AT_ONCE) as threads:
            list(threads.map(copy, files))
        if not set(files) <= set(self._walk()):
            raise Changed(f"{self} changed while it was being moved to {target}; try again")
        self.delete([file.name for file in sorted(files, key=lambda file: -file.size)])

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Path]:
        self.prepare()
        with tempfile.TemporaryDirectory(prefix="rollstream-draft-") as draft:
            yield Path(draft)
            # A folder counts as a run once it has its config.json, so that goes last.
            for path in sorted(
                filter(Path.is_file, Path(draft).rglob("[!.]*")), key=lambda it: it.name == "config.json"
            ):
                with path.open("rb") as content:
                    self.write(str(path.relative_to(draft)), content, None)

    def _walk(self, folder: str = "", after: str = "") -> Iterator[File]:
        with self._explaining(folder):
            for page in self._store.list(self._key(folder) or None, offset=self._key(after) if after else None):
                yield from map(self._file, page)

    def _key(self, name: str) -> str:
        return "/".join(filter(None, [*self._path, name]))

    def _file(self, meta: Mapping[str, Any]) -> File:
        name = "/".join(meta["path"].split("/")[len(self._path) :])
        return File(name, meta["size"], meta["e_tag"] or "", meta["last_modified"].timestamp())

    def _explaining(self, name: str) -> contextlib.AbstractContextManager[None]:
        return explaining(f"{self}/{name}".rstrip("/"))


def _is_lock(file: File) -> bool:
    return file.name.startswith(".") and file.name.endswith(".lock")


class _Ranges(io.RawIOBase):
    """Reads one version of an object. Each request that follows on from the last is larger, up to RANGE_BYTES."""

    def __init__(self, files: S3Files, file: File) -> None:
        self._files, self._file = files, file
        self._position, self._ahead, self._step = 0, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position != self._position:
            self._position, self._ahead, self._step = position, memoryview(b""), 0
        return position

    def readinto(self, buffer: Any) -> int:
        if not self._ahead:
            self._step = min(max(len(buffer), 8 * self._step), RANGE_BYTES)
            end = min(self._position + self._step, self._file.size)
            self._ahead = memoryview(self._files.read_range(self._file, self._position, end))
        count = min(len(buffer), len(self._ahead))
        buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        return count
