"""A task as the trace records it, and as a session worker receives it."""

import re
from functools import lru_cache
from operator import not_
from typing import Any

from pydantic import Field

from ..configs.base import Omitted
from ..configs.errors import suggest
from .harbor import HarborParts
from .record import Record
from .tree import Tree

# verifiers requires these keys of `task.data` to have particular types, and refuses a record where they do not. A
# column with such a name is moved to `columns`, unless it is text and the key is one of _TEXT_KEYS.
_TEXT_KEYS = {"name", "description", "workdir", "agent_user"}
_OTHER_KEYS = {
    *("idx", "skills", "network_allow", "network_block"),
    *("artifacts", "artifact_max_bytes", "timeout", "resources"),
}


@lru_cache(maxsize=1024)
def plain_name(column: str) -> str:
    """Return what is left of a column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", column).casefold()


class WireTaskData(Record):
    """The task's input for the agent, together with the columns of its row. `data["column"]` reads a column."""

    id: Omitted[str] = None
    prompt: Any = ""
    system_prompt: Omitted[str] = None
    earlier_messages: list[dict[str, str]] = Field(default_factory=list, exclude_if=not_)
    """The turns before the prompt, such as a few-shot set's examples. Each has a `role` and a `content`."""
    followups: list[str] = Field(default_factory=list, exclude_if=not_)
    files: dict[str, str] = Field(default_factory=dict, exclude_if=not_)
    image: Omitted[str] = None
    columns: dict[str, Any] = Field(default_factory=dict, exclude_if=not_)
    """The row's columns whose names clash with a field above, or with a key that verifiers reserves."""

    @classmethod
    def from_row(cls, row: dict[str, Any], given: dict[str, Any]) -> "WireTaskData":
        """Combine a row with `given`, the fields that were made from it. Columns that clash move to `columns`."""
        plain, displaced = {}, {}
        for name, value in row.items():
            if name in cls.model_fields:
                if not value or value != given.get(name):
                    displaced[name] = value
            elif name in _OTHER_KEYS or (name in _TEXT_KEYS and not isinstance(value, str)):
                displaced[name] = value
            else:
                plain[name] = value
        return cls.model_validate({**plain, **given, "columns": displaced})

    def row(self) -> dict[str, Any]:
        """Return the columns under their original names, plus the fields made from them. A column wins a clash."""
        data = self.model_dump()
        displaced = data.pop("columns", {})
        return data | displaced

    def get(self, column: str, default: Any = None) -> Any:
        row = self.row()
        return row.get(_spelling(column, row), default)

    def __contains__(self, column: str) -> bool:
        row = self.row()
        return _spelling(column, row) in row

    def __getitem__(self, column: str) -> Any:
        row = self.row()
        if (name := _spelling(column, row)) not in row:
            raise KeyError(f"the task has no column {column!r}; {suggest(column, row)}")
        return row[name]


def _spelling(column: str, row: dict[str, Any]) -> str:
    """Return the column's name as the row spells it, such as "ANSWER" for "answer", if only one name fits."""
    near = [] if column in row else [name for name in row if plain_name(name) == plain_name(column)]
    return near[0] if len(near) == 1 else column


class TaskInfo(Record):
    type: str = "Task"
    key: str = ""
    """The task's id."""
    hash: str = ""
    data: WireTaskData = Field(default_factory=WireTaskData)


class Task(Record):
    info: TaskInfo
    hidden_files: dict[str, str] = {}
    """Files that are written for the verify command. They are never recorded in the trace."""
    images: list[str] = Field(default_factory=list, exclude_if=not_)
    """The first prompt's pictures, as data URLs."""
    build: Omitted[Tree] = None
    """The files that the task's image is built from."""
    harbor: Omitted[HarborParts] = None
    policy_version: Omitted[int] = None
    group_size: Omitted[int] = None
    rewinds: Omitted[int] = None
    seat: Omitted[dict[str, Any]] = None
    """The keys of the primary seat that `submit` replaced for this group."""
