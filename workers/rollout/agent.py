"""Builds the harness and the runtime that a seat's config names."""

from typing import Any

from ...configs.agent import AgentConfig
from ...configs.env import WireEnvConfig
from ...configs.registry import find_code
from ...configs.runtime import RuntimeConfig
from ...configs.taskset import TasksetConfig
from ...schemas.task import Task
from ..failures import Unsupported
from ..harnesses.base import Harness
from ..redaction import read_variable
from ..runtimes.base import BoxPlan, Needs, Runtime


class BaseAgent:
    """A seat's harness and runtime. The exported `Agent`, in `local/solo.py`, adds methods to run one on its own."""

    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        self.harness: Harness[Any] = find_code("harness", config.harness.id)(config.harness)
        self._runtime: type[Runtime] = find_code("runtime", config.runtime.type)

    @property
    def runtime_config(self) -> RuntimeConfig:
        return self.config.runtime

    def new_box(self, plan: BoxPlan | None = None) -> Runtime:
        """Return a box of this seat's runtime, not yet started. The default plan has only this agent's needs."""
        box = self._runtime(self.runtime_config)
        box.plan = plan or BoxPlan(self.needs())
        return box

    def needs(self) -> Needs:
        """Return what the agent needs of the host in its box: the config's `mounts` and the harness's own needs."""
        return Needs(mounts=tuple(self.config.harness.mounts)) + self.harness.needs()

    def check_host(self) -> None:
        """Raise NotInstalled if this host cannot run the harness or the runtime."""
        self.harness.check_host()
        self.new_box().check_host()

    def warning(self, role: str) -> str | None:
        """Return a warning if the agent would run commands without a sandbox, and otherwise None."""
        if self.config.runtime.type != "subprocess" or not self.harness.executes_code:
            return None
        return (
            f"the subprocess runtime protects nothing: what the {self.config.harness.id} agent runs can read and "
            f"change all that the worker can, the answers too. For a sandbox, set env.{role}.runtime.type to bwrap."
        )

    def check_task(self, task: Task, taskset: TasksetConfig) -> None:
        """Raise Unsupported if the harness cannot give the agent the task's images, earlier turns or MCP servers.

        Ignoring them instead would score the agent on a different task.
        """
        if task.images and not self.harness.takes_images:
            raise Unsupported(f"the {self.config.harness.id} harness takes no images; remove taskset.prompt_images")
        if task.info.data.earlier_messages and not self.harness.takes_history:
            raise Unsupported(
                f"task {task.info.key!r} has turns before its prompt, and the {self.config.harness.id} harness cannot "
                "give its agent a history; use the bash, chat or command harness, or put the turns in taskset.prompt"
            )
        if taskset.mcp_servers and not self.harness.takes_mcp_servers:
            raise Unsupported(f"the {self.config.harness.id} harness takes no MCP servers; remove taskset.mcp_servers")
        # The oracle needs no tools, and a `command` agent is told of a Harbor task's servers by a variable.
        is_told = self.harness.takes_mcp_servers or self.config.harness.id in ("oracle", "command")
        if task.harbor and task.harbor.mcp_servers and not is_told:
            raise Unsupported(f"the task has MCP servers, and the {self.config.harness.id} harness takes none")

    def forwarded_env(self) -> dict[str, str]:
        """Return the worker's variables that `forward_env` names. Raises NotInstalled if one is not set."""
        return {name: read_variable(name, "forward_env") for name in self.config.harness.forward_env}


def agents_of(env: WireEnvConfig) -> dict[str, BaseAgent]:
    """Return each seat's agent, by role. The judge of `agentic-judge` gets the runtime of the box it borrows."""
    seats = env.seats()
    if env.id == "agentic-judge":
        seats["judge"].runtime = env.agent.runtime
    return {role: BaseAgent(AgentConfig.model_validate(seat)) for role, seat in seats.items()}


def warnings_of(env: WireEnvConfig) -> list[str]:
    return [warning for role, agent in agents_of(env).items() if (warning := agent.warning(role))]
