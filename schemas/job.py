"""The private records that pass between the stages."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec

from ..configs.agent import AgentConfig, WireAgentConfig
from ..configs.base import Omitted
from ..configs.env import PRIMARY
from ..configs.run import WireRunConfig
from ..configs.user_files import imports_of
from .messages import Error
from .provenance import Provenance
from .record import Record
from .score_settings import describe_changes, score_settings
from .task import Task
from .trace import AgentInfo, RolloutInfo, RuntimeInfo, WireTrace
from .tree import Tree

Remedy = Literal["retry", "rerun", "none", "stop", "halt"]
"""What to do after a failed attempt. `Failure.remedy` describes each."""


def stored_group(group: str, rewinds: int | None) -> str:
    """Return the run's id for a submitted group. A trainer uses its ids again after a rewind, but results are final."""
    return f"{group}--r{rewinds}" if rewinds else group


def submitted_group(rollout: RolloutInfo) -> str:
    """Return the id that the rollout's group was submitted with."""
    return rollout.group.removesuffix(stored_group("", rollout.rewinds))


class SweepPlace(Record):
    """Which of a sweep's runs this is."""

    name: str
    values: dict[str, str]
    """The label of the run's value on each axis."""
    digest: str = ""
    """It stands for the values themselves, and shows when a label has passed to another value."""


class RunSpec(Record):
    """All that a worker needs to know of a run, apart from its tasks."""

    uid: str
    config: WireRunConfig
    config_dir: str
    sources: dict[str, str] = {}
    """The text of each reward file and of the flow's file, and of the files that they import, by path."""
    tasks: int = 0
    build: Omitted[Tree] = None
    """The files that the runtime's image is built from."""
    provenance: Omitted[Provenance] = None
    sweep: Omitted[SweepPlace] = None

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def total(self) -> int:
        """The number of rollouts in the run."""
        return self.tasks * self.config.rollouts

    @property
    def skipped_tasks(self) -> dict[str, list[str]]:
        """The ids of the tasks that were left out as unsupported, by cause."""
        return (self.provenance and self.provenance.skipped_tasks) or {}

    @cached_property
    def strict_seats(self) -> dict[str, AgentConfig]:
        """The seats by role, validated with their plugins' config models. Raises ValidationError if one is missing."""
        return {role: AgentConfig.model_validate(seat) for role, seat in self.config.env.seats().items()}

    def for_task(self, task: Task) -> "RunSpec":
        """Return the spec with the endpoint, the model and the sampling that the task was submitted with."""
        if not task.seat:
            return self
        agent = WireAgentConfig.model_validate(self.config.env.agent.model_dump() | task.seat)
        config = self.config.model_copy(update={"env": self.config.env.model_copy(update={"agent": agent})})
        # A copy would keep the cached `strict_seats`.
        return RunSpec.model_validate({name: getattr(self, name) for name in RunSpec.model_fields} | {"config": config})

    def changed_settings(self, newer: "RunSpec") -> list[str]:
        """Describe each change to a setting that affects the score.

        Results from before and after such a change do not belong in the same run.
        """
        old, new = (score_settings(spec.config, spec.config_dir, spec.sources) for spec in (self, newer))
        return describe_changes(old, new)

    def user_file(self, name: str) -> tuple[str, str, dict[str, str]]:
        """Return the full path and the text of a reward's or the flow's file, and the files that it imports."""
        return str(Path(self.config_dir, name)), self.sources[name], imports_of(name, self.sources)

    def new_trace(self, job: "Job", task: Task, role: str = PRIMARY) -> WireTrace:
        group, _, index = job.rollout.rpartition("-")
        agent = self.for_task(task).config.env.seats()[role]
        rollout = RolloutInfo(
            run=self.name,
            run_uid=self.uid,
            id=job.rollout,
            group=group,
            group_size=task.group_size or self.config.rollouts,
            index=int(index),
            attempt=job.attempt,
            revision=job.revision,
            policy_version=task.policy_version,
            env=self.config.env.id,
            rewinds=task.rewinds,
        )
        seat = AgentInfo[WireAgentConfig](name=role, config=agent, runtime=RuntimeInfo(**agent.runtime.model_dump()))
        return WireTrace(
            rollout=rollout, task=task.info, agent=seat, errors=job.earlier_errors() if role == PRIMARY else []
        )


@dataclass(frozen=True, eq=False)
class Job:
    """One attempt at one rollout, as a worker holds it."""

    run: str
    uid: str
    spec_version: int
    rollout: str
    attempt: int
    revision: int
    token: str
    """Proves that the worker holds the job: the fencing token for a session worker, the entry's id for a scorer."""
    task: bytes
    errors: bytes
    """The errors of earlier attempts, one JSON object a line."""
    may_pack: bool = False
    """Whether all who read the result can unpack its tokens."""

    @classmethod
    def first(cls, spec: RunSpec, rollout: str) -> "Job":
        """Return the first attempt at a rollout that runs without Redis."""
        return cls(spec.name, spec.uid, 1, rollout, attempt=1, revision=1, token="", task=b"", errors=b"")

    def earlier_errors(self) -> list[Error]:
        return [Error.model_validate(msgspec.json.decode(line)) for line in self.errors.splitlines()]
