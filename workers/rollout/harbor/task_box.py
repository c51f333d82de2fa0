"""A box of a Harbor task, whose user and network change from phase to phase."""

import asyncio
import stat
import time
from collections.abc import Mapping

from ....configs.taskset import TasksetConfig
from ....schemas.harbor import Environment, Healthcheck, Network
from ....schemas.tree import unpack
from ...failures import SetupError
from ...redaction import tail
from ...runtimes.base import Finished, Runtime, in_bash
from .allowlist_proxy import AllowlistProxy

LOGS = "/logs"
OPEN_FOLDER = (stat.S_IFDIR | 0o777, b"")


class TaskBox:
    def __init__(self, box: Runtime, environment: Environment, taskset: TasksetConfig) -> None:
        self.box, self.environment = box, environment
        self.proxy = AllowlistProxy(may_reach_the_worker="network" in (taskset.allow_host or ()))
        self.env: dict[str, str] = {}
        """The variables that a program needs in order to use the present network."""
        self._is_connected = environment.network.mode == "public"

    async def set_up(self) -> None:
        """Call it once the box has started."""
        await self.box.write_entries(LOGS, dict.fromkeys(("agent", "verifier", "artifacts"), OPEN_FOLDER))
        if self.environment.workspace:
            await self.box.write_entries(self.box.workspace, unpack(self.environment.workspace))
        await self._use(self.environment.network)
        await self.wait_until_healthy(self.environment.healthcheck)

    async def enter(self, user: str | None, network: Network | None = None) -> None:
        """Run later programs as that user, with that network or else the box's own."""
        await self.box.become(user)
        await self._use(network or self.environment.network)

    async def run(self, command: str, seconds: float | None = None, env: Mapping[str, str] | None = None) -> Finished:
        return await self.box.run(in_bash(command), seconds, {**self.env, **(env or {})})

    async def empty(self, folder: str) -> None:
        """Leave an empty folder that any user may write to. It may be a mount point, so it is not removed."""
        parent, _, name = folder.rpartition("/")
        await self.box.write_entries(parent or "/", {name: OPEN_FOLDER})
        await self.box.write_entries(folder, {}, emptied=True)

    async def wait_until_healthy(self, check: Healthcheck | None) -> None:
        if not check:
            return
        start_period_end, failures = time.monotonic() + check.start_period_sec, 0
        while (result := await self.run(check.command, check.timeout_sec)).exit_code != 0:
            starting = time.monotonic() < start_period_end
            if not starting and (failures := failures + 1) >= check.retries:
                raise SetupError(f"the task's healthcheck never passed:\n{tail(result.stdout + result.stderr, 2000)}")
            await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)

    async def _use(self, network: Network) -> None:
        if (is_connected := network.mode == "public") != self._is_connected:
            await self.box.set_network(is_connected)
            self._is_connected = is_connected
        await self.proxy.allow(network.hosts)
        self.env = {}
        if network.mode == "allowlist":
            origin = await self.box.reach(self.proxy)
            direct = ",".join(["localhost", "127.0.0.1", "::1", *self.environment.sidecars])
            env = {"http_proxy": origin, "https_proxy": origin, "no_proxy": direct}
            # Node.js ignores the proxy variables unless it is told to read them.
            self.env = env | {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}
