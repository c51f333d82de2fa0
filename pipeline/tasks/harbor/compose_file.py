"""Checks a task's compose file before the run."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ....configs.taskset import TasksetConfig
from ....schemas.task import Tree

COMPOSE_FILE = "docker-compose.yaml"


@dataclass
class Findings:
    """Each text is a phrase with its remedy, worded the same for every task that it fits."""

    refusals: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)
    """The services other than `main`."""
    defines_main: bool = False
    """Whether the file itself gives `main` an image or a build."""


def inspect(files: Tree, config: TasksetConfig, runtime: str, task_variables: Collection[str]) -> Findings:
    """Check the compose file among `files`. Raises ValueError if it is not valid.

    `task_variables` are the names in the task's `environment.env`, which the file may read.
    """
    return Findings(["docker compose is not supported"])
