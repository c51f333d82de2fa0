"""Maps task ids to values in a temporary file, so that memory does not grow with the task set."""

import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from typing import TypeVar

T = TypeVar("T", str, int)


class TaskIndex(Mapping[str, T]):
    def __init__(self) -> None:
        # With an empty name, SQLite keeps 2 MB in memory and the rest in a temporary file that is deleted on exit.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE tasks (id PRIMARY KEY, value) WITHOUT ROWID")
        weakref.finalize(self, self._db.close)

    def __setitem__(self, task: str, value: T) -> None:
        self._db.execute("INSERT OR REPLACE INTO tasks VALUES (?, ?)", (_stored(task), value))

    def __getitem__(self, task: str) -> T:
        for (value,) in self._db.execute("SELECT value FROM tasks WHERE id = ?", (_stored(task),)):
            return value
        raise KeyError(task)

    def __iter__(self) -> Iterator[str]:
        return (task.decode(errors="surrogatepass") for (task,) in self._db.execute("SELECT id FROM tasks"))

    def __len__(self) -> int:
        return self._db.execute("SELECT count(*) FROM tasks").fetchone()[0]


def _stored(task: str) -> bytes:
    return task.encode(errors="surrogatepass")
