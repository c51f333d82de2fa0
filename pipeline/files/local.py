"""A folder on this machine, or on a shared disk where `flock` works."""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Self

from .base import Changed, File, Files, FolderBusy


def sync_folder(path: Path) -> None:
    """Sync a folder to disk, so that a file that was just created or renamed in it survives a crash."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _described(name: str, found: os.stat_result) -> File:
    return File(name, found.st_size, str(found.st_ino), found.st_mtime)


class LocalFiles(Files):
    def __init__(self, path: Path) -> None:
        self.location = self.path = path

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def home(self) -> str:
        return f"{socket.gethostname()}:{self.path.resolve()}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def sibling(self, name: str) -> Self:
        return type(self)(self.path.with_name(name))

    def exists(self) -> bool:
        return self.path.exists()

    def prepare(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def find(self, name: str) -> File | None:
        try:
            return _described(name, (self.path / name).stat())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def files_in(self, folder: str, after: str = "") -> list[File]:
        names = sorted(f"{folder}/{path.name}" for path in (self.path / folder).glob("[!.]*"))
        return [file for name in names if name > after and (file := self.find(name))]

    def folders_with(self, names: Sequence[str], depth: int) -> list[str]:
        found = (path for level in range(depth + 1) for name in names for path in self.path.glob("*/" * level + name))
        return list(dict.fromkeys("/".join(path.parent.relative_to(self.path).parts) for path in found))

    def open(self, file: File) -> BinaryIO:
        try:
            return (self.path / file.name).open("rb", buffering=2**20)
        except FileNotFoundError:
            raise Changed(f"{self.path / file.name} has just been removed") from None

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, pieces: Iterable[bytes], replacing: File | None, labels: Mapping[str, str] = {}) -> bool:
        path = self.path / name
        folders = [self.path / folder for folder in Path(name).parents]
        for folder in reversed(folders[:-1]):
            folder.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for folder in folders:
            sync_folder(folder)
        return True

    def create(self, name: str, data: bytes) -> File:
        self.write(name, [data], None)
        return _described(name, (self.path / name).stat())

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It stops at the first folder that is not empty.
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with (self.path / f".{name}.lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FolderBusy(f"another rollstream is using {self.path}; wait for it, or stop it") from None
            yield

    def rename(self, name: str) -> None:
        self.path.rename(self.path.with_name(name))

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Path]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self.path.parent) as staging:
            (draft := Path(staging, self.path.name)).mkdir()
            yield draft
            draft.rename(self.path)
