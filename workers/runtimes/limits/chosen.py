"""Chooses a box's limits from the config, the task, and what the host can enforce."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ....configs.runtime import SandboxConfig
from ...failures import NotInstalled
from ..base import BoxPlan

KEYS = ("cpu", "memory", "disk", "processes", "shared_memory")
DEFAULT_PROCESSES = 4096
DEFAULT_SHARED_MEMORY = 1
DISK_RESERVE_BYTES = 16 * 2**20
"""A box with a disk limit gets this much more, which is held back until its tests run."""

Obstacles = Mapping[str, str]
"""For each limit that cannot be enforced, the reason and the remedy."""


def in_bytes(gibibytes: float) -> int:
    return max(1, round(gibibytes * 2**10)) * 2**20


def refuse_unenforced(config: SandboxConfig, obstacles: Obstacles) -> None:
    for key in (key for key in obstacles if getattr(config, key)):
        raise NotInstalled(f"runtime.{key} cannot be enforced on this host: {obstacles[key]}, or remove the key")


@dataclass(frozen=True)
class Limits:
    """Each has the unit of the config's key, and is None if it is not applied."""

    cpu: float | None = None
    memory: float | None = None
    disk: float | None = None
    processes: int | None = None
    shared_memory: float | None = None
    not_enforced: list[str] = field(default_factory=list)
    """The limits that the task sets and that the host cannot enforce."""

    @classmethod
    def choose(cls, config: SandboxConfig, plan: BoxPlan, obstacles: Obstacles) -> Self:
        """Raises NotInstalled if the config sets a limit that cannot be enforced."""
        refuse_unenforced(config, obstacles)
        asked = {key: getattr(config, key) or getattr(plan, key) for key in ("cpu", "memory", "disk")}
        # Files in /dev/shm count as memory, and killing a process does not free them.
        shared_memory = config.shared_memory or min(DEFAULT_SHARED_MEMORY, (asked["memory"] or float("inf")) / 2)
        wanted = asked | {"processes": config.processes or DEFAULT_PROCESSES, "shared_memory": shared_memory}
        applied: dict[str, Any] = {key: value for key, value in wanted.items() if key not in obstacles}
        return cls(**applied, not_enforced=[key for key in asked if asked[key] and key in obstacles])

    @property
    def disk_bytes(self) -> int | None:
        return in_bytes(self.disk) + DISK_RESERVE_BYTES if self.disk else None

    def recorded(self) -> dict[str, Any]:
        """Return the keys for the trace's `agent.runtime`. The others are there only if the config sets them."""
        return {"cpu": self.cpu, "memory": self.memory, "disk": self.disk}
