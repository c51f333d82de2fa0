"""Turns Harbor task folders into tasks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....configs.errors import UsageError, list_names, suggest
from ....configs.loading import read_toml
from ....configs.run import RunConfig
from ....schemas.task import Task
from ..rows.hub import splits_among
from ..selection import Candidate, Selection
from .task import read_task

_SIGNS_OF_A_TASK = ("task.toml", "instruction.md", "tests/test.sh")


def _is_task(folder: Path) -> bool:
    return any((folder / name).exists() for name in _SIGNS_OF_A_TASK)


def task_folders(root: Path) -> list[Path]:
    children = [child for child in sorted(root.iterdir()) if not child.name.startswith((".", "__"))]
    if folders := [root] if _is_task(root) else [child for child in children if child.is_dir() and _is_task(child)]:
        return folders
    files = splits_among(str(path.relative_to(root)) for path in (*children, *root.glob("*/*")))
    remedy = f". To read the task files in it, add a name or a glob to the path: {list_names(files)}" if files else ""
    raise UsageError(f"{root} has no Harbor tasks; each is a folder with task.toml and instruction.md{remedy}")


class HarborTaskSet:
    """The tasks in a folder of Harbor tasks.

    Each iteration reads the folders again. A task that cannot be run the way Harbor would run it raises UsageError.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config, self._selection = config, Selection(config.taskset)

    def __iter__(self) -> Iterator[Task]:
        candidates = (Candidate(folder.name, self._row(folder), folder) for folder in self._folders())
        return (read_task(chosen.place, self._config) for chosen in self._selection.choose(candidates))

    def from_memory(self, task: object) -> Task:
        """Return the task whose folder has that name. Raises ValueError if there is none."""
        by_name = {folder.name: folder for folder in self._folders()}
        if not isinstance(task, str) or task not in by_name:
            raise ValueError(f"name a Harbor task by its folder; {suggest(str(task), by_name)[:500]}")
        return read_task(by_name[task], self._config)

    def _folders(self) -> list[Path]:
        return task_folders(Path(self._config.taskset.path))

    def _row(self, folder: Path) -> dict[str, Any]:
        """Return what `taskset.where` sees of a task: its id and its metadata."""
        has_settings = self._selection.where and (folder / "task.toml").exists()
        metadata = read_toml(folder / "task.toml").get("metadata") if has_settings else None
        return (metadata if isinstance(metadata, dict) else {}) | {"id": folder.name}
