"""The limits of one container."""

import os
from typing import Any

from ....configs.runtime import ContainerConfig
from ..base import BoxPlan
from ..supervisor_client import SupervisorClient


class ContainerLimits:
    def __init__(self, container: str, supervisor: SupervisorClient) -> None:
        self._container, self._supervisor = container, supervisor
        self._cpu: float | None = None
        self._memory: float | None = None

    def check_host(self, config: ContainerConfig) -> None:
        """Raise NotInstalled if the config sets a limit that this host cannot enforce."""

    async def resolve(self, config: ContainerConfig, plan: BoxPlan, image: str) -> dict[str, Any]:
        """Choose the limits, and return them as keys of the config. It starts nothing that needs closing."""
        self._cpu, self._memory = config.cpu or plan.cpu, config.memory or plan.memory
        return {"cpu": self._cpu, "memory": self._memory}

    def run_options(self) -> list[str]:
        # Docker refuses more cores than the host has.
        options = ["--cpus", f"{min(self._cpu, os.cpu_count() or self._cpu):g}"] if self._cpu else []
        if self._memory:
            size = f"{round(self._memory * 1024)}m"
            options += ["--memory", size, "--memory-swap", size]
        return options

    def compose_keys(self) -> dict[str, Any]:
        """Return the same limits as keys of a compose service."""
        keys: dict[str, Any] = {"cpus": min(self._cpu, os.cpu_count() or self._cpu)} if self._cpu else {}
        if self._memory:
            keys |= dict.fromkeys(("mem_limit", "memswap_limit"), f"{round(self._memory * 1024)}m")
        return keys

    async def started(self) -> None:
        """Called once the container's supervisor answers."""

    async def usage(self) -> dict[str, Any]:
        return {}

    async def close(self) -> None:
        """Called after the supervisor has stopped, also if it never started."""
