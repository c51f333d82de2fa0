"""A seat's config, made into the harness and the runtime that it names."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from pydantic import ValidationError

from ...configs.agent import AgentConfig, WireAgentConfig
from ...configs.env import WireEnvConfig
from ...configs.errors import UsageError, describe
from ...configs.plugins import find_plugin
from ...configs.run import RunConfig
from ...configs.runtime import RuntimeConfig
from ...configs.taskset import TasksetConfig
from ...pipeline.loop_thread import LoopThread
from ...pipeline.tasks.checks import name_the_image
from ...schemas.task import Task
from ...schemas.trace import WireTrace
from ..failures import Unsupported
from ..harnesses.acp import ConfiguredAcpHarness
from ..harnesses.base import Harness
from ..harnesses.bash import BashHarness, ChatHarness
from ..harnesses.command import CommandHarness
from ..harnesses.oracle import OracleHarness
from ..host.process import uninterrupted
from ..presets.catalog import PRESETS
from ..redaction import read_variable
from ..runtimes.base import BoxPlan, Needs, Runtime
from ..runtimes.bwrap import BwrapRuntime
from ..runtimes.container import ContainerRuntime
from ..runtimes.subprocess import SubprocessRuntime

HARNESSES: dict[str, type[Harness[Any]]] = {
    "acp": ConfiguredAcpHarness,
    "command": CommandHarness,
    "bash": BashHarness,
    "chat": ChatHarness,
    "oracle": OracleHarness,
    **PRESETS,
}
RUNTIMES: dict[str, type[Runtime]] = {
    "subprocess": SubprocessRuntime,
    "bwrap": BwrapRuntime,
    "docker": ContainerRuntime,
    "podman": ContainerRuntime,
}


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        harness_id, runtime_type = config.harness.id, config.runtime.type
        harness = find_plugin("harness", harness_id, HARNESSES) or HARNESSES[harness_id]
        self.harness: Harness[Any] = harness(config.harness)
        self._runtime = find_plugin("runtime", runtime_type, RUNTIMES) or RUNTIMES[runtime_type]

    @property
    def runtime_config(self) -> RuntimeConfig:
        return self.config.runtime

    def new_box(self, plan: BoxPlan | None = None) -> Runtime:
        box = self._runtime(self.runtime_config)
        box.plan = plan or BoxPlan(self.needs())
        return box

    def needs(self) -> Needs:
        return Needs(mounts=tuple(self.config.harness.mounts)) + self.harness.needs()

    def check_host(self) -> None:
        """Raises NotInstalled."""
        self.harness.check_host()
        self.new_box().check_host()

    def warning(self, role: str) -> str | None:
        if self._runtime is not SubprocessRuntime or not self.harness.executes_code:
            return None
        return (
            f"the subprocess runtime protects nothing: what the {self.config.harness.id} agent runs can read and "
            f"change all that the worker can, the answers too. For a sandbox, set env.{role}.runtime.type to bwrap."
        )

    @contextlib.asynccontextmanager
    async def open_box(self, *guests: "Agent") -> AsyncIterator[Runtime]:
        """A box of this seat's runtime that the caller owns, fit for this agent and for the guests."""
        config, build = name_the_image(self._as_a_run())
        needs = sum((guest.needs() for guest in guests), self.needs())
        box = Agent(config.env.agent).new_box(BoxPlan(needs, build=build))
        try:
            await box.prepare()
            await box.start()
            yield box
        finally:
            await uninterrupted(box.close())

    async def run_async(self, task: str | Mapping[str, Any], *, box: Runtime | None = None, **tables: Any) -> WireTrace:
        """One rollout of a prompt or a row, with no Redis. `tables` are a config's, such as `rewards` and `taskset`."""
        from ..local.solo import run_row

        return await run_row(self._as_a_run(**tables), task, self, box)

    def run(self, task: str | Mapping[str, Any], **tables: Any) -> WireTrace:
        """The same for a program that is not async, or a notebook."""
        with contextlib.closing(LoopThread()) as thread:
            return thread.call(self.run_async(task, **tables))

    def _as_a_run(self, **tables: Any) -> RunConfig:
        try:
            return RunConfig.model_validate({"name": "solo", **tables, "env": {"agent": self.config}})
        except ValidationError as error:
            raise UsageError(describe(error.errors())) from None

    def check_task(self, task: Task, taskset: TasksetConfig) -> None:
        """A harness that passed over part of a task would be judged on another one."""
        if task.images and not self.harness.takes_images:
            raise Unsupported(f"the {self.config.harness.id} harness takes no images; remove taskset.prompt_images")
        if taskset.mcp_servers and not self.harness.takes_mcp_servers:
            raise Unsupported(f"the {self.config.harness.id} harness takes no MCP servers; remove taskset.mcp_servers")

    def forwarded_env(self) -> dict[str, str]:
        return {name: read_variable(name, "forward_env") for name in self.config.harness.forward_env}


def make_agent(config: AgentConfig | WireAgentConfig | Mapping[str, Any]) -> Agent:
    """The agent of a seat's config, such as `trace.agent.config`."""
    return Agent(AgentConfig.model_validate(config))


def agents_of(env: WireEnvConfig) -> dict[str, Agent]:
    """By role. A judge that borrows the solver's box is given that runtime."""
    seats = env.seats()
    if env.id == "agentic-judge":
        seats["judge"].runtime = env.agent.runtime
    return {role: make_agent(seat) for role, seat in seats.items()}


def warnings_of(env: WireEnvConfig) -> list[str]:
    return [warning for role, agent in agents_of(env).items() if (warning := agent.warning(role))]
