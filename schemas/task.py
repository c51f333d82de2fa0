"""A task as the trace records it, and as a session worker receives it."""

import base64
import re
import zlib
from operator import not_
from typing import Any

from pydantic import Field

from ..configs.base import Omitted
from ..configs.errors import suggest
from .record import Record

# verifiers gives these keys of `task.data` a type, and refuses a record that breaks it.
_TEXT_KEYS = {"name", "description", "workdir", "agent_user"}
_OTHER_KEYS = {
    *("idx", "skills", "network_allow", "network_block"),
    *("artifacts", "artifact_max_bytes", "timeout", "resources"),
}


class WireTaskData(Record):
    """What the agent is given, beside the row's own columns. `data["column"]` reads a column."""

    id: Omitted[str] = None
    prompt: Any = ""
    system_prompt: Omitted[str] = None
    followups: list[str] = Field(default_factory=list, exclude_if=not_)
    files: dict[str, str] = Field(default_factory=dict, exclude_if=not_)
    image: Omitted[str] = None
    columns: dict[str, Any] = Field(default_factory=dict, exclude_if=not_)
    """The row's values for columns whose names are taken."""

    @classmethod
    def from_row(cls, row: dict[str, Any], given: dict[str, Any]) -> "WireTaskData":
        """Join a row and what was made from it, losing no column."""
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
        """Every column by its own name, over what was made from the row."""
        data = self.model_dump()
        displaced = data.pop("columns", {})
        return data | displaced

    def get(self, column: str, default: Any = None) -> Any:
        return self.row().get(column, default)

    def __contains__(self, column: str) -> bool:
        return column in self.row()

    def __getitem__(self, column: str) -> Any:
        row = self.row()
        if column not in row:
            raise KeyError(f"the task has no column {column!r}; {suggest(column, row)}")
        return row[column]


class TaskInfo(Record):
    type: str = "Task"
    key: str = ""
    """The task's id."""
    hash: str = ""
    data: WireTaskData = Field(default_factory=WireTaskData)


Tree = dict[str, tuple[int, str]]
"""A folder on its way: by path, a mode and the content, compressed and in base64."""


def unpack(tree: Tree) -> dict[str, tuple[int, bytes]]:
    """The mode and the content of each path."""
    return {
        name: (mode, zlib.decompress(base64.b64decode(text)) if text else b"") for name, (mode, text) in tree.items()
    }


VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}", re.DOTALL)
"""A value in a Harbor task's `env` that stands for one of the worker's variables."""


class Healthcheck(Record):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class HarborParts(Record):
    """What a Harbor task has beyond its prompt and its image. A timeout that is None is the seat's."""

    folder: str
    """Where it really lies on the producer's host, so that a box there can hide it."""
    tests: Tree
    solution: Tree
    workspace: Tree
    """Its `environment` folder, where that holds no Dockerfile."""
    agent_seconds: float | None
    verifier_seconds: float | None
    build_seconds: float
    agent_user: str | None
    verifier_user: str | None
    env: dict[str, str]
    verifier_env: dict[str, str]
    solution_env: dict[str, str]
    workdir: str | None
    cpu: float | None
    memory: float | None
    network: bool
    healthcheck: Healthcheck | None


class Task(Record):
    info: TaskInfo
    hidden_files: dict[str, str] = {}
    """Written for the verify command. They never enter the trace."""
    images: list[str] = Field(default_factory=list, exclude_if=not_)
    """The first prompt's pictures, as data URLs."""
    build: Omitted[Tree] = None
    """What its image is built from."""
    harbor: Omitted[HarborParts] = None
    policy_version: Omitted[int] = None
