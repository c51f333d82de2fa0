"""Turns Harbor task folders into tasks."""

import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ....configs.errors import UsageError, suggest
from ....configs.loading import read_toml
from ....configs.run import RunConfig
from ....schemas.task import Task
from ..causes import commonest_first, count_tasks, describe_causes, some_names, tasks_counted
from ..checks import missing_image
from ..rows.base import Row
from ..selection import Candidate, Selection
from .folders import find_task, list_tasks, sets_among
from .task import UnsupportedTask, read_task

_ALWAYS_READ = {"task.toml", "instruction.md", "environment", "tests", "steps"}


class HarborTaskSet:
    """The chosen tasks in a folder of Harbor tasks.

    The first iteration reads them all before it raises UsageError, so that the error lists every task that is invalid
    or unsupported. Later ones read the folders of the same tasks again.
    """

    def __init__(self, config: RunConfig, absent: Mapping[Path, str] | None = None) -> None:
        """`absent` has the paths whose content is not really there, each with the reason."""
        self._config, self._root = config, Path(config.taskset.path)
        self._lacks = self._by_task(absent or {})
        self._runnable: list[Path] | None = None
        self._invalid: dict[str, list[str]] = defaultdict(list)
        self._warned: dict[str, list[str]] = defaultdict(list)
        self._deeper_sets: list[Path] = []
        self.skipped: dict[str, list[str]] = {}
        """The ids of the tasks that the first iteration left out as unsupported, by cause."""

    def __iter__(self) -> Iterator[Task]:
        return self._survey() if self._runnable is None else map(self._read, self._runnable)

    def find(self, task_id: str) -> Task:
        """Return the task with that id, whether it is chosen or not, and read no other. Raises UsageError."""
        if not (folder := find_task(self._root, task_id)):
            raise UsageError(f"there is no task {task_id!r}; {self._hint(task_id)}")
        return self._read(folder)

    def from_memory(self, task: object) -> Task:
        """Return the task whose folder has that name. Raises ValueError if there is none."""
        if not isinstance(task, str) or not (folder := find_task(self._root, task)):
            raise ValueError(f"name a Harbor task by its folder; {self._hint(str(task))}")
        return self._read(folder)

    def warnings(self) -> list[str]:
        """Return what the first iteration found to warn of."""
        found = [
            f"{warning} ({tasks_counted(len(tasks))}: {some_names(tasks, 3)})"
            for warning, tasks in commonest_first(self._warned)
        ]
        if deeper := [str(folder.relative_to(self._root)) for folder in self._deeper_sets]:
            found.append(f"the tasks in {some_names(deeper)} lie deeper and are not read; give each folder its own run")
        if self.skipped:
            heading = f"taskset.skip_unsupported leaves out {tasks_counted(count_tasks(self.skipped))}:"
            found.append("\n".join([heading, *describe_causes(self.skipped)]))
        return found

    def _survey(self) -> Iterator[Task]:
        self._invalid.clear()
        self._warned.clear()
        runnable, unsupported = [], defaultdict[str, list[str]](list)
        for folder in self._chosen():
            try:
                task = self._read(folder)
            except UnsupportedTask as error:
                for cause in dict.fromkeys(error.causes):
                    unsupported[cause].append(folder.name)
            except UsageError as error:
                self._note_invalid(folder, error)
            else:
                runnable.append(folder)
                for warning in dict.fromkeys(task.harbor.warnings if task.harbor else ()):
                    self._warned[warning].append(folder.name)
                yield task
        if self._invalid or not runnable or (unsupported and not self._config.taskset.skip_unsupported):
            raise UsageError(self._refusal(unsupported, len(runnable)))
        self._runnable, self.skipped = runnable, dict(unsupported)

    def _chosen(self) -> list[Path]:
        candidates = (Candidate(folder.name, {}, folder) for folder in self._folders())
        try:
            return [it.place for it in Selection(self._config.taskset).choose(candidates, self._row)]
        except UsageError:
            if self._invalid:  # `where` could not judge those tasks, which may be why it chose none.
                return []
            raise

    def _folders(self) -> list[Path]:
        """Return the tasks to choose among, without listing the set if `include` has only ids that exist."""
        config = self._config.taskset
        if config.include and not config.exclude and not any(map(glob.has_magic, config.include)):
            named = [find_task(self._root, name) for name in sorted(set(config.include))]
            if all(named):
                return list(filter(None, named))
        tasks, others = list_tasks(self._root)
        self._deeper_sets = [] if config.include else sets_among(others)
        return tasks

    def _row(self, candidate: Candidate) -> Row | None:
        """Return what `taskset.where` sees of a task: its id and its metadata."""
        settings = candidate.place / "task.toml"
        try:
            metadata = read_toml(settings).get("metadata") if settings.exists() else None
        except UsageError as error:
            return self._note_invalid(candidate.place, error)
        return (metadata if isinstance(metadata, dict) else {}) | {"id": candidate.id}

    def _read(self, folder: Path) -> Task:
        if lacks := self._lacks.get(folder.resolve()) if self._lacks else None:
            raise UnsupportedTask(folder, sorted(lacks))
        task = read_task(folder, self._config)
        if cause := missing_image(task, self._config):
            raise UnsupportedTask(folder, [f"the task {cause}"])
        return task

    def _by_task(self, absent: Mapping[Path, str]) -> dict[Path, set[str]]:
        """Return the reasons by each folder that would need the path, if it were a task."""
        is_oracle = self._config.env.agent.harness.id == "oracle"
        needed, lacks = _ALWAYS_READ | ({"solution"} if is_oracle else set()), defaultdict(set)
        for path, reason in absent.items():
            for part in (it for it in (path, *path.parents) if it.name in needed):
                lacks[part.parent].add(reason)
        return lacks

    def _note_invalid(self, folder: Path, error: UsageError) -> None:
        """Record the error without the task's own path, so that tasks with the same mistake are listed together."""
        problem = str(error).removeprefix(f"{folder}: ").replace(f"{folder}/", "").replace(str(folder), "its folder")
        self._invalid[problem].append(folder.name)

    def _refusal(self, unsupported: dict[str, list[str]], runnable: int) -> str:
        invalid, left_out, config = count_tasks(self._invalid), count_tasks(unsupported), self._config.taskset
        total = tasks_counted(invalid + left_out + runnable)
        lines = [f"{invalid + left_out:,} of the {total} chosen in {self._root} cannot be run."]
        if invalid:
            lines += [f"Not valid ({invalid:,}); mend them, or name them in taskset.exclude:"]
            lines += describe_causes(self._invalid)
        if unsupported:
            lines += [f"Not supported ({left_out:,}):", *describe_causes(unsupported)]
        if unsupported and runnable and not config.skip_unsupported:
            lines.append(f"To run the other {runnable:,} without these, set taskset.skip_unsupported = true.")
        elif unsupported and not runnable:
            higher = " taskset.limit counts unsupported tasks too, so a higher one may help." if config.limit else ""
            lines.append(f"That leaves no task to run.{higher}")
        return "\n".join(lines)

    def _hint(self, name: str) -> str:
        return suggest(name, (folder.name for folder in list_tasks(self._root)[0]))[:500]
