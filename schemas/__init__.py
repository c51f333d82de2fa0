"""The records that rollstream writes and reads: traces, episodes and their parts."""

from ..configs.agent import AgentConfig, WireAgentConfig
from ..configs.harness import WireHarnessConfig
from .episode import Episode, WireEpisode
from .samples import Sample
from .task import WireTaskData
from .trace import AgentInfo, MissingAcpMeta, Trace, Turn, WireTrace

__all__ = [
    "AgentConfig",
    "AgentInfo",
    "Episode",
    "MissingAcpMeta",
    "Sample",
    "Trace",
    "Turn",
    "WireAgentConfig",
    "WireEpisode",
    "WireHarnessConfig",
    "WireTaskData",
    "WireTrace",
]
