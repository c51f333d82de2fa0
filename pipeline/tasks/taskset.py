"""The tasks of a run whose tasks are rows."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...configs.errors import UsageError, suggest
from ...configs.rewards import ScoringConfig
from ...configs.taskset import TasksetConfig
from ...schemas.encoding import decode, encode
from ...schemas.task import Task
from .builder import TaskBuilder
from .rows.base import MAX_ROW_CHARACTERS, TOO_DEEP, Layout, is_too_deep
from .rows.formats import Place, is_table, read_rows
from .rows.sources import Source, find_source
from .selection import Candidate, Selection
from .task_index import TaskIndex
from .templates import MissingColumn

MAX_SUGGESTED = 1000


def group_of(task_id: str) -> str:
    """Return the id of a task's group: the task's own id or, if that is unsafe in a key, a sanitized form of it."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", task_id):
        return task_id
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', task_id)[:40]}_{hashlib.sha256(task_id.encode()).hexdigest()[:12]}"


class TaskSet:
    """The chosen tasks in the files of `taskset.path`.

    Each iteration reads the files again, one row at a time. A bad row raises UsageError with its place.
    """

    def __init__(self, config: TasksetConfig, scoring: ScoringConfig) -> None:
        self._config, self._builder, self._selection = config, TaskBuilder(config, scoring), Selection(config)
        where = self._selection.where
        self._layout = Layout(
            wanted=frozenset(self._builder.wanted_columns | (where.columns if where else set())),
            optional=frozenset(self._builder.optional_columns),
            rows=config.rows,
            columns=tuple(config.columns) if config.columns else None,
            quotes=config.quotes,
        )
        self.source: Source | None = None
        """The files, which the first iteration finds. Later ones read the same, even if a glob then matches more."""
        self.files_read: dict[Path, None] = {}
        """Those of the files that have been opened, in order. A limit may leave some unread."""

    def __iter__(self) -> Iterator[Task]:
        places = TaskIndex[str]()
        for candidate in self._selection.choose(self._candidates()):
            task, task_id, place = self._build(candidate), candidate.id, candidate.place
            if task_id in places:
                earlier = places[task_id].removeprefix(f"{place.file}, ")
                raise UsageError(
                    f"{place}: the id {task_id!r} is also on {earlier}; "
                    'make ids unique with a template in taskset.id, or set it to "" to number the rows'
                )
            # The file is named only where there are several, to keep the index of a million tasks small.
            places[task_id] = str(place) if self.source and self.source.files[1:2] else f"{place.unit} {place.number}"
            yield task
        if not places:
            raise UsageError(f"{self._config.path} has no tasks")

    def find(self, task_id: str) -> Task:
        """Return the task with that id, whether it is chosen or not, reading no further. Raises UsageError."""
        others: list[str] = []
        for candidate in self._candidates():
            if candidate.id == task_id:
                return self._build(candidate)
            others += [candidate.id] if len(others) < MAX_SUGGESTED else []
        raise UsageError(f"there is no task {task_id!r}; {suggest(task_id, others)[:500]}")

    def from_memory(self, task: str | Mapping[str, Any]) -> Task:
        """Build a task from a prompt or a row. If it has no id, a hash of its content is used. Raises ValueError."""
        try:
            text = encode({"prompt": task} if isinstance(task, str) else dict(task))
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        except TypeError as error:
            raise ValueError(f"give a prompt, or a row of values that JSON can hold ({error})") from None
        if len(text) > MAX_ROW_CHARACTERS:
            raise ValueError("the row is over the limit of 8 MiB")
        if is_too_deep(row := decode(text)):
            raise ValueError(TOO_DEEP)
        task_id = self._builder.task_id(row) or hashlib.sha256(text).hexdigest()[:16]
        return self._builder.build(row, task_id, Path(self._config.path).parent)

    def _candidates(self) -> Iterator[Candidate]:
        """Yield every row. One with no id of its own gets its position among all the rows, whichever are chosen."""
        self.source = self.source or find_source(self._config.path)
        position = 0
        for file in self.source.files:
            self.files_read[file] = None
            for place, row in read_rows(file, self._layout):
                try:
                    task_id = self._builder.task_id(row)
                except ValueError as error:
                    raise self._bad_row(place, error) from None
                yield Candidate(task_id or str(position), row, place)
                position += 1

    def _build(self, candidate: Candidate) -> Task:
        try:
            return self._builder.build(candidate.row, candidate.id, candidate.place.file.parent)
        except ValueError as error:
            raise self._bad_row(candidate.place, error) from None

    def _bad_row(self, place: Place, error: ValueError) -> UsageError:
        if isinstance(error, MissingColumn) and is_table(place.file) and not self._config.columns:
            return UsageError(f"{place}: {error}. If the file has no header, name its columns in taskset.columns")
        return UsageError(f"{place}: {error}")
