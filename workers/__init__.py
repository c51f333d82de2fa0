"""The stages and what they drive."""

from typing import TYPE_CHECKING

from ..configs.lazy_imports import lazy_exports

if TYPE_CHECKING:
    from .harnesses.acp import AcpHarness as AcpHarness
    from .harnesses.base import Harness as Harness
    from .harnesses.base import HarnessSession as HarnessSession
    from .harnesses.base import SessionContext as SessionContext
    from .host.process import LiveProcess as LiveProcess
    from .host.process import Process as Process
    from .local.solo import Agent as Agent
    from .local.solo import make_agent as make_agent
    from .rollout.rollout import Rollout as Rollout
    from .rollout.seat import Seat as Seat
    from .runtimes.base import Needs as Needs
    from .runtimes.base import Runtime as Runtime

_MODULES = {
    "AcpHarness": ".harnesses.acp",
    "Harness": ".harnesses.base",
    "HarnessSession": ".harnesses.base",
    "SessionContext": ".harnesses.base",
    "LiveProcess": ".host.process",
    "Process": ".host.process",
    "Needs": ".runtimes.base",
    "Runtime": ".runtimes.base",
    "Agent": ".local.solo",
    "make_agent": ".local.solo",
    "Rollout": ".rollout.rollout",
    "Seat": ".rollout.seat",
}
__all__ = [*_MODULES, "prime_agent"]  # pyright: ignore[reportUnsupportedDunderAll]
__getattr__ = lazy_exports(__name__, _MODULES)
