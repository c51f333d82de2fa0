"""Reads and checks a run before anything is queued, and decides whether it may resume an earlier one."""

import logging
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from ..configs.errors import UsageError
from ..configs.git_url import parse_git_url
from ..configs.loading import ConfigSource, load_source
from ..configs.paths import git_cache, is_harbor_folder
from ..configs.run import RunConfig, WireRunConfig
from ..configs.user_files import read_sources
from ..schemas.job import RunSpec
from ..schemas.provenance import Provenance
from ..schemas.task import Task
from .prices import require_prices
from .provenance import record_provenance
from .tasks.answers.advice import unsuitable_rewards
from .tasks.checks import check_fit, check_image, name_the_image, refuse_mounting
from .tasks.git_checkouts import check_out
from .tasks.harbor.task_set import HarborTaskSet
from .tasks.prompt_images import unsent_pictures
from .tasks.task_index import TaskIndex
from .tasks.taskset import TaskSet

log = logging.getLogger(__name__)

SAMPLE_TASKS = 200
# These now leave out thinking and prefer a marked answer, which they did not in runs that record no provenance.
READ_REPLIES_ANEW = ("exact", "contains", "numeric", "regex", "judge")
# A trainer's weights change at every step, and these keys may change with them.
NAME_THE_WEIGHTS = ("env.agent.model", "env.agent.sampling.cache_salt")
START_OVER = "use another name, or --fresh to start over"


class Plan:
    """A run whose every task has been read and checked, with nothing yet enqueued."""

    def __init__(self, config: RunConfig, config_dir: Path, fed: bool = False, only: str | None = None) -> None:
        """With `fed`, no tasks are read here: a program submits them later. With `only`, that one task is read."""
        sources = read_sources(config, config_dir)
        if not fed and not config.taskset.path:
            raise UsageError("taskset.path: this key is required; name the file of tasks")
        git_url = parse_git_url(config.taskset.path)
        self._checkout = check_out(git_url) if git_url else None
        self.config, self.fed = _with_path(config, git_url.public) if git_url else config, fed
        if self._checkout:
            config = _with_path(config, str(self._checkout.path))
            for folder in (git_cache(), *self._checkout.path.parents):
                if folder.is_relative_to(git_cache()):
                    refuse_mounting(config, folder, "the tasks")
        self.is_harbor = bool(config.taskset.path) and is_harbor_folder(Path(config.taskset.path))
        check_fit(config, self.is_harbor, fed)
        config, build = name_the_image(config)
        absent = self._checkout.absent if self._checkout else {}
        self.tasks = HarborTaskSet(config, absent) if self.is_harbor else TaskSet(config.taskset, config)
        self.hashes = TaskIndex[str]()
        self.first: Task | None = None
        self.first_with_history: Task | None = None
        self.warnings: list[str] = []
        self._read(() if fed else self.tasks if only is None else [self.tasks.find(only)], config)
        # Only the producer reads skip_unsupported, and a worker of an older release refuses a key that it lacks.
        stored = _with_path(config, self.config.taskset.path).model_dump(exclude={"taskset": {"skip_unsupported"}})
        self.spec = RunSpec(
            uid=uuid.uuid4().hex,
            config=WireRunConfig.model_validate(stored),
            config_dir=str(config_dir),
            sources=sources,
            tasks=len(self.hashes),
            build=build,
            provenance=self._provenance(config, config_dir),
        )
        require_prices(self.spec.config)

    @classmethod
    def load(cls, source: ConfigSource, overrides: Mapping[str, str] | None = None, fed: bool = False) -> Self:
        return cls(*load_source(source, overrides), fed)

    def _read(self, tasks: Iterable[Task], config: RunConfig) -> None:
        sample = []
        for task in tasks:
            check_image(task, config)
            self.hashes[task.info.key] = task.info.hash
            self.first = self.first or task
            self.first_with_history = self.first_with_history or (task if task.info.data.earlier_messages else None)
            sample += [task.info.data] if len(sample) < SAMPLE_TASKS else []
        self.warnings += unsuitable_rewards(sample, config)
        if sample and config.taskset.prompt_images is None:
            self.warnings += unsent_pictures(sample[0].row())
        if isinstance(self.tasks, HarborTaskSet):
            self.warnings += self.tasks.warnings()

    def _provenance(self, config: RunConfig, config_dir: Path) -> Provenance:
        commit, tasks = self._checkout.commit if self._checkout else None, self.tasks
        if isinstance(tasks, HarborTaskSet):
            return record_provenance(config, config_dir, (), commit, tasks.skipped)
        return record_provenance(
            config, config_dir, tasks.files_read, commit or (tasks.source and tasks.source.revision)
        )

    @property
    def total(self) -> int:
        return self.spec.total

    def continue_from(
        self, earlier: RunSpec, task_hashes: Iterable[tuple[str, str]], where: str, has_scores: bool
    ) -> None:
        """Adopt an earlier run's uid, so that this plan resumes it.

        Raises UsageError if a task or a setting that affects the score has changed, or if `rollouts` went down.
        The agent's files may change only while the run has no score, so that an agent that crashed can be mended.
        """
        changes = earlier.changed_settings(self.spec)
        if self.fed and self.config.env.agent.trains:
            changes = [change for change in changes if change.partition(":")[0] not in NAME_THE_WEIGHTS]
        before, now = earlier.provenance, self.spec.provenance
        changes += before.edited_agent_files(now) if before and now and has_scores else []
        skipped = {key: cause for cause, keys in self.spec.skipped_tasks.items() for key in keys}
        for key, digest in task_hashes:
            if self.hashes.get(key) != digest and len(changes) < 10:
                change = f"task {key!r} was {'edited' if key in self.hashes else 'removed'}"
                change = f"task {key!r} is now unsupported: {skipped[key]}" if key in skipped else change
                changes += [change] if change not in changes else []
        if self.spec.config.rollouts < earlier.config.rollouts:
            changes.append(f"rollouts went down from {earlier.config.rollouts} to {self.spec.config.rollouts}")
        if changes and before and now and before.revision and now.revision not in (None, before.revision):
            remedy = f"add @{before.revision} to its name"
            if self._checkout:
                remedy = f'set taskset.path = "{self._checkout.url.pinned(before.revision)}"'
            changes.append(f"the repository has a new revision; to keep the run's, {remedy}")
        if not before and "task '0' was removed" in changes and self.first and self.first.info.data.id:
            changes.append(
                'the run numbered its tasks, and a column now gives their ids; to undo that, set taskset.id = ""'
            )
        if changes:
            listed = "".join(f"\n  {change}" for change in changes)
            raise UsageError(f"run {earlier.name!r} in {where} cannot resume with these changes; {START_OVER}:{listed}")
        reads_replies = any(it.fn in READ_REPLIES_ANEW for it in earlier.config.functions().values())
        if not before and has_scores and reads_replies and self.spec.uid != earlier.uid:
            log.warning(
                "an older release scored the results so far, and its built-in rewards read some replies differently; "
                "to score them all alike, use `rollstream replay` on the finished run"
            )
        self.spec.uid = earlier.uid
        if before and now:
            self.spec.provenance = now.resumed_from(before)


def _with_path(config: RunConfig, path: str) -> RunConfig:
    return config.model_copy(update={"taskset": config.taskset.model_copy(update={"path": path})})
