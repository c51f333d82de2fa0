"""Finds the task folders of a Harbor set."""

import os
from collections.abc import Iterator
from pathlib import Path

from ....configs.errors import UsageError, list_names
from ..rows.hub import splits_among

_SIGNS_OF_A_TASK = ("task.toml", "instruction.md", "tests/test.sh")
_NOT_TASKS = (".", "__")
# The path may be any folder, such as a home, so the search for sets in it is bounded.
MAX_DEPTH = 4
MAX_SEARCHED = 2000
MAX_SETS_SHOWN = 20


def _is_task(folder: Path) -> bool:
    # Use os.path, because Path.exists raises an error if the name is too long for a file.
    return any(os.path.exists(f"{folder}/{name}") for name in _SIGNS_OF_A_TASK)  # noqa: PTH110


def _subfolders(root: Path) -> Iterator[Path]:
    with os.scandir(root) as entries:
        yield from (root / it.name for it in entries if not it.name.startswith(_NOT_TASKS) and it.is_dir())


def find_task(root: Path, name: str) -> Path | None:
    """Return the folder of the task with that id, without listing the set."""
    if _is_task(root):
        return root if name == root.name else None
    is_plain = name and "/" not in name and not name.startswith(_NOT_TASKS)
    return root / name if is_plain and _is_task(root / name) else None


def list_tasks(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the set's task folders in the order of their names, and its other folders."""
    if _is_task(root):
        return [root], []
    tasks, others = [], []
    for folder in sorted(_subfolders(root), key=lambda folder: folder.name):
        (tasks if _is_task(folder) else others).append(folder)
    return tasks, others


def sets_among(folders: list[Path]) -> list[Path]:
    """Return the folders, among and below these, that have tasks directly in them."""
    found, left = [], MAX_SEARCHED
    for _ in range(MAX_DEPTH):
        level, folders = folders[:left], []
        left -= len(level)
        for folder in (it for it in level if os.access(it, os.R_OK | os.X_OK)):
            if any(map(_is_task, _subfolders(folder))):
                found.append(folder)
            else:
                folders += (it for it in _subfolders(folder) if not it.is_symlink())
    return sorted(found)


def require_tasks(root: Path) -> None:
    """Raise UsageError if the folder is not a task and has none, and say what it has instead."""
    if _is_task(root) or any(map(_is_task, _subfolders(root))):
        return
    problem = f"{root} has no Harbor tasks; each is a folder with task.toml and instruction.md"
    if sets := sets_among(list(_subfolders(root))):
        lines = [f"\n  {it.relative_to(root)} ({len(list_tasks(it)[0]):,} tasks)" for it in sets[:MAX_SETS_SHOWN]]
        lines += [f"\n  and {len(sets) - MAX_SETS_SHOWN:,} more"] if len(sets) > MAX_SETS_SHOWN else []
        problem += f". Its tasks lie deeper, so add one of these folders to taskset.path:{''.join(lines)}"
    names = (str(path.relative_to(root)) for path in (*root.iterdir(), *root.glob("*/*")))
    if files := splits_among(name for name in names if not name.startswith(_NOT_TASKS)):
        problem += "\n" if sets else ". "
        problem += f"To read the task files in it, add a name or a glob to the path: {list_names(files)}"
    raise UsageError(problem)
