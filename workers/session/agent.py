"""A seat's config, made into the harness and the runtime that it names."""

from collections.abc import Mapping
from typing import Any

from ...configs.agent import AgentConfig, WireAgentConfig
from ...configs.plugins import load_plugin
from ...configs.runtime import RuntimeConfig
from ..harnesses.acp import ConfiguredAcpHarness
from ..harnesses.base import Harness
from ..harnesses.bash import BashHarness
from ..harnesses.command import CommandHarness
from ..redaction import read_variable
from ..runtimes.base import Runtime
from ..runtimes.subprocess import SubprocessRuntime

HARNESSES: dict[str, type[Harness[Any]]] = {"acp": ConfiguredAcpHarness, "command": CommandHarness, "bash": BashHarness}
RUNTIMES: dict[str, type[Runtime]] = {"subprocess": SubprocessRuntime}


class Agent:
    def __init__(self, config: AgentConfig) -> None:
        self.config = config
        harness_id, runtime_type = config.harness.id, config.runtime.type
        harness = HARNESSES.get(harness_id) or load_plugin("harness", harness_id, HARNESSES)
        self.harness: Harness[Any] = harness(config.harness)
        self._runtime = RUNTIMES.get(runtime_type) or load_plugin("runtime", runtime_type, RUNTIMES)

    @property
    def runtime_config(self) -> RuntimeConfig:
        return self.config.runtime

    def new_box(self) -> Runtime:
        return self._runtime(self.runtime_config)

    def forwarded_env(self) -> dict[str, str]:
        return {name: read_variable(name, "forward_env") for name in self.config.harness.forward_env}


def make_agent(config: AgentConfig | WireAgentConfig | Mapping[str, Any]) -> Agent:
    """The agent of a seat's config, such as `trace.agent.config`."""
    return Agent(AgentConfig.model_validate(config))
