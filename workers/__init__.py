"""The stages and what they drive."""

from typing import TYPE_CHECKING

from ..configs.exports import lazy_exports

if TYPE_CHECKING:
    from .harnesses.acp import AcpHarness as AcpHarness
    from .harnesses.base import Harness as Harness
    from .harnesses.base import HarnessSession as HarnessSession
    from .harnesses.base import SessionContext as SessionContext
    from .process import LiveProcess as LiveProcess
    from .process import Process as Process
    from .runtimes.base import Needs as Needs
    from .runtimes.base import Runtime as Runtime
    from .session.agent import Agent as Agent
    from .session.agent import make_agent as make_agent
    from .session.rollout import Rollout as Rollout
    from .session.seat import Seat as Seat

_MODULES = {
    "AcpHarness": ".harnesses.acp",
    "Harness": ".harnesses.base",
    "HarnessSession": ".harnesses.base",
    "SessionContext": ".harnesses.base",
    "LiveProcess": ".process",
    "Process": ".process",
    "Needs": ".runtimes.base",
    "Runtime": ".runtimes.base",
    "Agent": ".session.agent",
    "make_agent": ".session.agent",
    "Rollout": ".session.rollout",
    "Seat": ".session.seat",
}
__all__ = [*_MODULES, "prime_agent"]  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
