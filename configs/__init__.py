"""Config models."""

from typing import TYPE_CHECKING

from .lazy_imports import lazy_exports

if TYPE_CHECKING:
    from .agent import AgentConfig as AgentConfig
    from .agent import WireAgentConfig as WireAgentConfig
    from .errors import UsageError as UsageError
    from .harness import HarnessConfig as HarnessConfig
    from .harness import WireHarnessConfig as WireHarnessConfig
    from .loading import load_config as load_config
    from .run import RunConfig as RunConfig
    from .runtime import RuntimeConfig as RuntimeConfig

_MODULES = {
    "AgentConfig": ".agent",
    "WireAgentConfig": ".agent",
    "UsageError": ".errors",
    "HarnessConfig": ".harness",
    "WireHarnessConfig": ".harness",
    "load_config": ".loading",
    "RunConfig": ".run",
    "RuntimeConfig": ".runtime",
}
__all__ = sorted(_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
