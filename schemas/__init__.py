"""The records."""

from ..configs.agent import AgentConfig, WireAgentConfig
from ..configs.harness import WireHarnessConfig
from .task import WireTaskData
from .trace import AgentInfo, MissingAcpMeta, Trace, Turn, WireTrace

__all__ = [
    "AgentConfig",
    "AgentInfo",
    "MissingAcpMeta",
    "Trace",
    "Turn",
    "WireAgentConfig",
    "WireHarnessConfig",
    "WireTaskData",
    "WireTrace",
]
