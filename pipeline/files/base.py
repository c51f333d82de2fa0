"""The interface under the sink and under every reader of results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from ...configs.errors import UsageError

Location = Path | str
"""A path on this machine, or an object store's URL."""


class FolderBusy(UsageError):
    """Another process holds the lock."""


class Changed(FolderBusy):
    """Another process has replaced or removed the file since it was looked up."""


@dataclass(frozen=True, order=True)
class File:
    name: str
    """Its path within the folder."""
    size: int
    version: str
    """It changes when the file is replaced, but not when a local file is appended to."""
    modified: float = field(compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    """What `write` was given. Only an object store keeps them, and only `find` returns them."""


class Files(ABC):
    """A folder, which need not exist yet. Its methods block, and raise OSError if the disk or the store fails."""

    location: Location

    def __str__(self) -> str:
        return str(self.location)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def home(self) -> str:
        """Where the folder is, in words that mean the same on every host. Redis records this."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Return a folder within this one."""

    @abstractmethod
    def sibling(self, name: str) -> Self: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def prepare(self) -> None:
        """Make the folder ready for writing, or raise the reason why it cannot be written to."""

    @abstractmethod
    def find(self, name: str) -> File | None: ...

    @abstractmethod
    def files_in(self, folder: str, after: str = "") -> list[File]:
        """Return the files of a folder within this one that come after the name `after`, in the order of names."""

    @abstractmethod
    def folders_with(self, names: Sequence[str], depth: int) -> list[str]:
        """Return the folders down to that depth that have a file of one of the names. This folder is ""."""

    @abstractmethod
    def open(self, file: File) -> BinaryIO:
        """Open the file for reading. Reading it raises Changed rather than give parts of two versions."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError."""

    def read_each(self, files: Iterable[File]) -> Iterator[tuple[File, BinaryIO]]:
        """Yield each file, open. They must be small enough to hold several in memory."""
        for file in files:
            with self.open(file) as content:
                yield file, content

    @abstractmethod
    def write(self, name: str, pieces: Iterable[bytes], replacing: File | None, labels: Mapping[str, str] = {}) -> bool:
        """Write the file atomically and durably, in place of the version `replacing`. None stands for no file.

        A local folder's writers hold its lock. An object store has none, and raises Changed if the file is not as
        expected. Returns False if the store could not check that, because of the file's size.
        """

    @abstractmethod
    def create(self, name: str, data: bytes) -> File:
        """Like `write` in place of no file, for a small one. Returns it."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def lock(self, name: str) -> AbstractContextManager[None]:
        """Hold a lock that is released if the process dies. Raises FolderBusy instead of waiting for a live holder."""

    def writing(self) -> AbstractContextManager[None]:
        """Keep other writers out for a moment, if `write` alone does not."""
        return self.lock("write")

    @abstractmethod
    def rename(self, name: str) -> None:
        """Move the files to the sibling of that name, which does not exist."""

    @abstractmethod
    def drafting(self) -> AbstractContextManager[Path]:
        """Give an empty local folder, whose files become this folder's if the block ends well."""
